"""Pages in headless Chromium. `opened` fails on any request, console error or warning."""

import numpy as np
import pandas as pd
import pytest

from msprof_cli.report import blocks
from msprof_cli.report.blocks import Column
from msprof_cli.report.model import Report
from msprof_cli.report.output import write
from support import SAMPLES, public, run
from support.outputs import SHOWN_NAMES, chromium, every_block, opened

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def page(browser, tmp_path_factory):
    write(every_block(), path := tmp_path_factory.mktemp("page") / "r.html")
    with opened(browser, path) as shown:
        yield shown


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def names(grid):
    return grid.locator(".widget > .scroll > table > tbody > .row > td:first-child > .name").all_text_contents()


def test_names_stay_text_in_every_block(page):
    assert page.locator("h1").text_content() == SHOWN_NAMES[0]
    assert page.locator("dd").all_text_contents() == page.locator("#warnings li").all_text_contents() == SHOWN_NAMES
    assert names(section(page, "Flat")) == SHOWN_NAMES
    for title in ("Waterfall", "Icicle", "Heat", "Lanes", "Plot", "Trend"):
        drawn = section(page, title).locator("svg text").all_text_contents()
        expected = SHOWN_NAMES[1:] if title == "Plot" else SHOWN_NAMES  # The first has no ratio to plot.
        assert all(any(text.startswith(name) for text in drawn) for name in expected), title


def test_sorting_is_by_value_with_missing_last(page):
    grid = section(page, "Flat")
    grid.get_by_role("button", name="Ratio").click()
    assert names(grid) == SHOWN_NAMES[::-1]
    grid.get_by_role("button", name="Ratio").click()
    assert names(grid) == [*SHOWN_NAMES[1:], SHOWN_NAMES[0]]


def test_a_tree_searches_sorts_opens_and_folds(page):
    tree, root = section(page, "Tree"), SHOWN_NAMES[0]
    for query, found in [("[RED]", [root, "[red]x"]), ("kernel 2", [root, "a|b"]), ("absent", []), ("", SHOWN_NAMES)]:
        tree.get_by_role("searchbox").fill(query)
        assert names(tree) == found
        assert tree.locator(".details .row").count() == (query == "kernel 2")
    tree.get_by_role("button", name="Time").click()
    assert names(tree) == [root, *SHOWN_NAMES[:0:-1]]
    tree.get_by_text("a|b").click()
    assert tree.locator(".details td td").all_text_contents() == ["kernel 2 of a|b", "5 ns"]
    tree.get_by_role("button", name="Fold").click()
    assert names(tree) == [root]


def test_a_huge_report_gives_a_small_page_that_says_so(browser, tmp_path):
    report = every_block([f"{'</b>' * 60} {number}" for number in range(5000)])
    cells = pd.MultiIndex.from_product([range(1024), map(str, range(200))], names=["rank", "path"]).to_frame()
    cells["ratio"] = np.random.default_rng(0).uniform(0.9, 1.1, len(cells))
    cells.loc[(700, "150"), "ratio"] = 9
    heat = blocks.HeatMap("Ranks", cells, Column("rank", ""), Column("path", ""), Column("ratio", ""))
    layout = [*report.blocks(), heat]
    report.view = lambda _report: layout
    write(report, path := tmp_path / "r.html")
    assert path.stat().st_size < 10_000_000
    with opened(browser, path) as page:
        assert "of 5,000 rows" in section(page, "Tree").locator(".note").text_content()
        drawn = section(page, "Ranks").locator(".widget").evaluate("chart => chart.data[0]")
        assert (len(drawn["x"]), drawn["z"][drawn["y"].index("150")][700]) == (1024, 9)
        section(page, "Flat").get_by_role("button", name="Show more").click()
        assert len(names(section(page, "Flat"))) > 100


def test_a_page_without_charts_leaves_the_library_out(browser, tmp_path):
    write(Report("plain", {"count": 1}, {"rows": pd.DataFrame({"name": ["a"]})}), path := tmp_path / "r.html")
    assert path.stat().st_size < 50_000
    with opened(browser, path) as page:
        assert names(page) == ["a"]


def test_the_main_job(browser, tmp_path):
    run("calibrate", "--baseline", SAMPLES / "pair/gpu.sqlite", SAMPLES / "pair/npu", "-o", path := tmp_path / "r.html")
    with opened(browser, path) as page:
        tree = page.locator("section", has=page.locator(".row[aria-expanded]")).first
        tree.get_by_role("searchbox").fill("RotaryEmbedding")
        tree.locator(".row").last.click()
        kernels = tree.locator(".details table").text_content()
        assert "rotary_embedding_kernel" in kernels and "RopeKernel" in kernels
        assert page.locator(".iciclelayer .slice").count() > 10
        waterfall = page.locator(".widget", has=page.locator(".waterfalllayer .point"))
        bars = dict(zip(*waterfall.evaluate("c => [c.layout.yaxis.ticktext, c.data[0].x]"), strict=True))
        *steps, end = bars.values()
        assert sum(steps) == pytest.approx(end) and "Attention" in bars


def test_a_capture_without_modules_opens_to_its_kernels(browser, tmp_path):
    before, after = (public(f"nsys/emitnvtx_nccl_{when}.sqlite") for when in ("before", "after"))
    run("calibrate", "--baseline", before, after, "-o", path := tmp_path / "r.html")
    with opened(browser, path) as page:
        assert page.locator(".iciclelayer .slice").count() == 0
        assert "attention kernels" in page.locator("svg text").all_text_contents()
        assert "nccl" in page.locator(".details").text_content()
        assert page.evaluate("[...document.querySelectorAll('.scroll')].every(s => s.scrollWidth <= s.clientWidth)")
