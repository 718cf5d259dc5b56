"""Pages in headless Chromium. `opened` fails on any request, console error or warning."""

import json
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest

from msprof_cli.report import blocks
from msprof_cli.report.blocks import Column
from msprof_cli.report.model import Report
from msprof_cli.report.output import write
from support import SAMPLES, public, run
from support.outputs import AWKWARD_NAMES, SHOWN_NAMES, every_block, opened
from support.pages import boxes, colour_at, drag, names, section, ticks, tip_at

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def page(browser, tmp_path_factory):
    write(every_block(), path := tmp_path_factory.mktemp("page") / "r.html")
    with opened(browser, path) as shown:
        yield shown


@pytest.fixture
def drawn(browser, tmp_path):
    """Opens a page of one block, and gives its section."""
    with ExitStack() as stack:

        def draw(block, width=1280):
            write(Report("demo", {}, {}, view=lambda _report: [block]), path := tmp_path / "r.html")
            return stack.enter_context(opened(browser, path, width)).locator("section")

        yield draw


def test_names_stay_text_in_every_block(page):
    assert page.locator("h1").text_content() == SHOWN_NAMES[0]
    assert page.locator("dd").all_text_contents() == page.locator("#warnings li").all_text_contents() == SHOWN_NAMES
    assert names(section(page, "Flat")) == SHOWN_NAMES
    for title in ("Waterfall", "Icicle", "Heat", "Lanes", "Strips", "Plot", "Trend"):
        texts = section(page, title).locator("svg text, .legend button").all_text_contents()
        expected = SHOWN_NAMES[1:] if title == "Plot" else SHOWN_NAMES  # The first has no ratio to plot.
        assert set(expected) <= set(texts), title
    heat = section(page, "Heat")
    heat.scroll_into_view_if_needed()
    assert tip_at(heat, ticks(heat, "x")["1"], ticks(heat, "y")[SHOWN_NAMES[0]])[-1] == f"Name {SHOWN_NAMES[0]}"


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


@pytest.mark.slow
def test_a_huge_report_gives_a_small_page_that_says_so(browser, tmp_path):
    report = every_block([f"{'</b>' * 60} {number}" for number in range(5000)])
    cells = pd.MultiIndex.from_product([range(1024), map(str, range(200))], names=["rank", "path"]).to_frame()
    cells["ratio"] = np.random.default_rng(0).uniform(0.9, 1.1, len(cells))
    cells.loc[(700, "150"), "ratio"] = 9
    heat = blocks.HeatMap("Ranks", cells, Column("rank", ""), Column("path", ""), Column("ratio", ""))
    layout = [*report.blocks(), heat]
    report.view = lambda _report: layout
    write(report, path := tmp_path / "r.html")
    assert path.stat().st_size < 6_000_000
    with opened(browser, path) as page:
        assert "of 5,000 rows" in section(page, "Tree").locator(".note").text_content()
        heat = section(page, "Ranks")
        assert "of 200 rows, those that stand out" in heat.locator(".note").last.text_content()
        (odd := heat.locator(".cells").last).scroll_into_view_if_needed()
        assert odd.bounding_box()["width"] >= 2
        x, y = ticks(heat, "x")["700"], ticks(heat, "y")["150"]
        drag(heat, (x - 5, y), (x + 5, y))
        assert tip_at(heat, ticks(heat, "x")["700"], y) == ["9.00x", " 700", " 150"]
        assert heat.locator(".figure").all_text_contents().count("9.00x") == 1
        section(page, "Flat").get_by_role("button", name="Show more").click()
        assert len(names(section(page, "Flat"))) > 100


def test_a_page_of_one_table_is_small(browser, tmp_path):
    write(Report("plain", {"count": 1}, {"rows": pd.DataFrame({"name": ["a"]})}), path := tmp_path / "r.html")
    assert path.stat().st_size < 50_000
    with opened(browser, path) as page:
        assert names(page) == ["a"]


def test_the_main_job(browser, tmp_path):
    outputs = ["-o", path := tmp_path / "r.html", "-o", tmp_path / "r.json"]
    run("calibrate", "--baseline", SAMPLES / "pair/gpu.sqlite", SAMPLES / "pair/npu", *outputs)
    summary = json.loads((tmp_path / "r.json").read_bytes())["summary"]
    with opened(browser, path) as page:
        tree = page.locator("section", has=page.locator(".row[aria-expanded]")).first
        tree.get_by_role("searchbox").fill("RotaryEmbedding")
        tree.locator(".row").last.click()
        kernels = tree.locator(".details table").text_content()
        assert "rotary_embedding_kernel" in kernels and "RopeKernel" in kernels
        assert page.locator(".box").count() > 10
        waterfall = page.locator(".widget", has=page.locator(".value"))
        first, *parts, last = boxes(waterfall, ".mark")["width"]
        assert last / first == pytest.approx(summary["candidate_wall_ns"] / summary["baseline_wall_ns"], rel=0.005)
        signs = [-1 if text.startswith("-") else 1 for text in waterfall.locator(".value").all_text_contents()[1:-1]]
        assert first + np.dot(signs, parts) == pytest.approx(last, abs=3)  # The smallest bars are widened to a pixel.
        assert "Attention" in ticks(waterfall, "y")


@pytest.mark.slow
def test_a_capture_without_modules_opens_to_its_kernels(browser, tmp_path):
    before, after = (public(f"nsys/emitnvtx_nccl_{when}.sqlite") for when in ("before", "after"))
    run("calibrate", "--baseline", before, after, "--structure", "marks", "-o", path := tmp_path / "r.html")
    with opened(browser, path) as page:
        assert page.locator(".box").count() == 0
        assert "attention kernels" in page.locator("svg text").all_text_contents()
        assert "nccl" in page.locator(".details").text_content()
        assert page.evaluate("[...document.querySelectorAll('.scroll')].every(s => s.scrollWidth <= s.clientWidth)")


def test_a_waterfall_steps_from_start_to_end(drawn):
    chart = drawn(blocks.Waterfall("", ("old", 4e6), [("up", 6e6), ("down", -2e6)], ("new", 8e6)))
    bars, at = boxes(chart, ".mark"), ticks(chart, "x")
    assert list(bars["left"]) == pytest.approx([at["0"], at["4 ms"], at["8 ms"], at["0"]], abs=1)
    assert list(bars["right"]) == pytest.approx([at["4 ms"], at["10 ms"], at["10 ms"], at["8 ms"]], abs=1)
    (red, green, _), (less_red, more_green, _) = (colour_at(chart, bars["x"][n], bars["y"][n]) for n in (1, 2))
    assert red > green and less_red < more_green
    assert tip_at(chart, bars["x"][2], bars["y"][2]) == ["down", "-2.00 ms"]


def test_a_waterfall_of_small_parts_draws_only_the_change(drawn):
    chart = drawn(blocks.Waterfall("", ("old", 100e6), [("up", 2e6), ("down", -1e6)], ("new", 101e6)))
    assert "from 100 ms to 101 ms" in chart.locator(".hint").text_content()
    bars, at = boxes(chart, ".mark"), ticks(chart, "x")
    assert list(bars["left"]) == pytest.approx([at["0"], at["1 ms"], at["0"]], abs=1)
    assert list(bars["right"]) == pytest.approx([at["2 ms"], at["2 ms"], at["1 ms"]], abs=1)


def test_an_icicle_is_to_scale_and_zooms(drawn):
    rows = pd.DataFrame(
        [
            ("model", 0, 800, 1000),
            ("norm", 1, 200, 100),
            ("mlp", 1, 200, 500),
            ("up", 2, 100, 250),
            ("loss", 0, 250, 250),
        ],
        columns=["name", "depth", "baseline_ns", "candidate_ns"],
    )
    rows["size_ns"] = [1000, 200, 500, 250, 250]
    chart = drawn(blocks.Icicle("", rows.eval("diff_ns = candidate_ns - baseline_ns")))

    def shown():
        return boxes(chart, ".box rect").set_axis(chart.locator(".box text:nth-of-type(1)").all_text_contents())

    whole = shown()
    shares = whole["height"] / whole["height"]["model"]
    assert dict(shares) == pytest.approx({"model": 1, "mlp": 0.5, "up": 0.25, "norm": 0.2, "loss": 0.25}, abs=0.005)
    assert whole["top"]["norm"] == pytest.approx(whole["bottom"]["mlp"], abs=1.5)
    assert whole["left"]["up"] == pytest.approx(whole["right"]["mlp"], abs=1.5)
    slower, faster = (colour_at(chart, *whole.loc[name, ["x", "y"]]) for name in ("mlp", "norm"))
    assert slower[0] > slower[1] and faster[0] < faster[1]
    assert tip_at(chart, *whole.loc["mlp", ["x", "y"]]) == ["mlp", "200 ns to 500 ns (+300 ns)"]
    chart.get_by_label("mlp").click()
    assert dict(shown()["height"] / whole["height"]["model"]) == pytest.approx({"mlp": 1.25, "up": 0.625}, abs=0.005)
    assert chart.locator(".crumb").all_text_contents() == ["All modules (+200 ns)", "model", "mlp"]
    chart.get_by_role("button", name="All modules").click()
    assert shown().equals(whole)


def test_a_heat_map_shades_by_value_and_leaves_gaps(drawn):
    rows = pd.DataFrame({"rank": [10, 2, 10, 2, 3], "step": [0, 0, 1, 1, 1], "diff_ns": [4e3, 2e3, -4e3, 0, np.nan]})
    axes = Column("rank", "rank"), Column("step", "step")
    chart = drawn(blocks.HeatMap("", rows, *axes, Column("diff_ns", "diff", signed=True)))
    x, y = ticks(chart, "x"), ticks(chart, "y")
    assert list(x) == ["2", "3", "10"] and chart.locator(".legend").text_content() == "diff -4.00 us+4.00 us"
    most, half, least, none = (np.array(colour_at(chart, x[rank], y[step])) for step in "01" for rank in ("10", "2"))
    assert most[0] > most[1] and least[0] < least[1] and half == pytest.approx((most + none) / 2, abs=0.01)
    assert chart.locator(".figure").all_text_contents() == ["+2.00 us", "+4.00 us", "0", "-4.00 us"]
    assert tip_at(chart, x["10"], y["1"]) == ["-4.00 us", "rank 10", "step 1"]


def test_lanes_join_partners_and_cross_out_a_fault(drawn):
    events = [("a", 1, "x", "plain"), ("c", 1, "x", "plain"), ("b", 1, None, "muted"), ("b", 2, None, "bad")]
    rows = pd.DataFrame(events, columns=["lane", "position", "link", "tone"]).assign(label="send", detail="why")
    chart = drawn(blocks.Lanes("", rows))
    y, (link,), (cross,) = ticks(chart, "y"), boxes(chart, ".link").itertuples(), boxes(chart, ".cross").itertuples()
    assert [link.top, link.bottom, cross.y] == pytest.approx([y["a"], y["c"], y["b"]], abs=1.5) and cross.x > link.x
    assert tip_at(chart, cross.x, cross.y) == ["send", "why"]


def test_a_plot_has_log_axes_a_legend_and_a_zoom(drawn):
    rows = pd.DataFrame({"size_bytes": [2**10, 2**20, 2**30, 1], "time_ns": [1e3, 1e6, 1e4, 0], "kind": list("abaa")})
    chart = drawn(blocks.Plot("", rows, Column("size_bytes", "size"), Column("time_ns", "time"), series="kind"))
    dots, x, y = boxes(chart, ".point"), ticks(chart, "x"), ticks(chart, "y")
    assert list(dots["x"]) == pytest.approx([x["1 KiB"], x["1 MiB"], x["1 GiB"]], abs=1)
    assert list(dots["y"]) == pytest.approx([y["1 us"], y["1 ms"], y["10 us"]], abs=1)
    assert y["1 us"] - y["1 ms"] == pytest.approx(3 * (y["1 us"] - y["10 us"]), abs=1)
    assert "Not drawn: 1 point" in chart.locator(".note").text_content()
    assert tip_at(chart, x["1 MiB"] + 6, y["1 ms"]) == ["b", "size: 1 MiB", "time: 1.00 ms"]
    drag(chart, (x["1 GiB"] - 40, y["10 us"] - 15), (x["1 GiB"] + 40, y["10 us"] + 15))
    assert "1 ms" not in ticks(chart, "y") and len(ticks(chart, "y")) > 3
    assert tip_at(chart, ticks(chart, "x")["1 GiB"], ticks(chart, "y")["10 us"])[1] == "size: 1 GiB"
    chart.locator(".framed").dblclick()
    assert ticks(chart, "y") == y
    chart.get_by_role("button", name="a", exact=True).click()
    assert tip_at(chart, *boxes(chart, ".point")[["x", "y"]].squeeze())[0] == "b"


def test_a_trend_starts_at_zero_and_breaks_at_a_missing_value(drawn):
    rows = pd.DataFrame({"day": ["mon", "tue", "wed", "thu"], "commit": list("abcd"), "wall_ns": [2e9, 4e9, None, 3e9]})
    chart = drawn(blocks.Trend("", rows, ["day", "commit"], [Column("wall_ns", "wall")]))
    dots, x, y = boxes(chart, ".point"), ticks(chart, "x"), ticks(chart, "y")
    assert list(dots["x"]) == pytest.approx([x["mon"], x["tue"], x["thu"]], abs=1)
    assert list(y["0"] - dots["y"]) == pytest.approx([n * (y["0"] - y["1 s"]) for n in (2, 4, 3)], abs=1)
    length = chart.locator(".series").evaluate("line => line.getTotalLength()")
    assert length == pytest.approx(np.hypot(x["tue"] - x["mon"], y["2 s"] - y["4 s"]), abs=1)
    assert tip_at(chart, x["tue"], y["4 s"]) == ["4.00 s", "tue", "b"]


@pytest.mark.parametrize("value", [0, np.nan, 5])
def test_charts_of_equal_or_missing_values_draw_without_errors(browser, tmp_path, value):
    rows = pd.DataFrame({"name": ["a", "b"], "depth": [0, 1], "size_ns": value})
    name, size = Column("name", ""), Column("size_ns", "")
    layout = [
        blocks.Waterfall("", ("a", 0), [], ("b", 0)),
        blocks.Icicle("", rows),
        blocks.HeatMap("", rows, name, name, size),
        blocks.Plot("", rows, size, size, series="name", lines=True, diagonal=True),
        blocks.Trend("", rows, ["name"], [size]),
    ]
    write(Report("demo", {}, {}, view=lambda _report: layout), path := tmp_path / "r.html")
    with opened(browser, path) as page:
        assert page.locator(".stage").count() == 5 and "NaN" not in page.locator("main").inner_html()


def test_charts_follow_a_window_that_narrows(browser, tmp_path):
    write(every_block([f"{'Qwen3DecoderLayer/' * 4}{n}" for n in range(30)]), path := tmp_path / "r.html")
    with opened(browser, path) as page:
        page.set_viewport_size({"width": 390, "height": 800})
        redrawn = "() => [...document.querySelectorAll('.stage > svg')].every(s => s.viewBox.baseVal.width < 390)"
        page.wait_for_function(redrawn)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        for chart in page.locator(".stage").all():
            frame, texts = boxes(chart, ":scope > svg").iloc[0], boxes(chart, ".tick, .value, .box text")
            assert frame["left"] - 1 <= texts["left"].min() and texts["right"].max() <= frame["right"] + 1
            if chart.locator(".x.tick").count():
                labels = boxes(chart, ".x.tick")
                assert not (labels["left"] < labels["right"].shift()).any()


def test_a_notebook_shows_several_reports_and_stays_as_it_was(browser, tmp_path):
    cells = "".join(every_block(names)._repr_html_() for names in (AWKWARD_NAMES, ['"><i>&amp;', "b"]))
    (path := tmp_path / "n.html").write_text(f'<meta charset="utf-8"><h1>Mine</h1>{cells}', encoding="utf-8")
    with opened(browser, path, ready="iframe") as page:
        first, second = (frame.content_frame for frame in page.locator("iframe").all())
        assert [first.locator("h1").text_content(), second.locator("h1").text_content()] == [
            SHOWN_NAMES[0],
            '"><i>&amp;',
        ]
        first.locator(".box").nth(1).click()
        assert (first.locator(".box").count(), second.locator(".box").count()) == (1, 2)
        assert boxes(page, "iframe")["height"].min() >= 600
        assert page.locator("h1").evaluate("title => getComputedStyle(title).borderLeftWidth") == "0px"
        assert first.locator("body").evaluate("() => window.frameElement") is None
