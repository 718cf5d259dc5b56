"""A page leads from a module's name to its kernels, by mouse and by keys, and gives each name one figure."""

import csv

import pytest

from support import SAMPLES, report, run
from support.outputs import opened
from support.pages import boxes, names, section
from support.scene import repeated
from support.scene_files import kineto

pytestmark = pytest.mark.xdist_group("browser")

DEMO = "calibrate", "--baseline", SAMPLES / "demo/gpu", SAMPLES / "demo/npu"
TREE = "Modules and their kernels, forward, per step"
FOCUSABLE = "a, button, input, summary, [tabindex]"


@pytest.fixture(scope="module")
def demo_page(tmp_path_factory):
    run(*DEMO, "-o", path := tmp_path_factory.mktemp("demo") / "r.html")
    return path


@pytest.fixture
def page(browser, demo_page):
    with opened(browser, demo_page) as shown:
        yield shown


def open_kernels(page):
    return page.locator(".target + .details").text_content()


def test_tab_reaches_everything_in_turn(page):
    count = page.locator(FOCUSABLE).evaluate_all("all => all.filter(one => one.checkVisibility()).length")
    page.evaluate("() => { window.seen = new Set(); addEventListener('focusin', event => seen.add(event.target)); }")
    for _ in range(count):
        page.keyboard.press("Tab")
    assert page.evaluate("seen.size") == count > 50


def test_the_headline_leads_to_a_modules_kernels_and_a_reload_stays_there(page):
    page.locator(".answer").get_by_role("link", name="RotaryEmbedding").click()
    for _ in range(2):
        assert "rotary_embedding_kernel" in open_kernels(page)
        assert 0 < boxes(page, ".target")["y"][0] < page.viewport_size["height"]
        page.reload()
        page.wait_for_selector("body[data-drawn]")


def test_a_finding_a_row_and_a_bar_lead_there_too_and_back_returns(page):
    page.locator("ol").get_by_role("link", name="SiluAndMul").first.click()
    assert "act_and_mul_kernel" in open_kernels(page)
    section(page, "Device time by module (self), per step").get_by_role("link", name="Attention", exact=True).click()
    assert "flash_fwd_kernel" in open_kernels(page)
    page.go_back()
    assert "act_and_mul_kernel" in open_kernels(page)

    bars = section(page, "From baseline to candidate: wall time per step")
    bars.locator(".stage > svg").focus()
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    assert bars.locator(".tip div").all_text_contents() == ["RotaryEmbedding", "+2.51 ms"]
    page.keyboard.press("Enter")
    assert "rotary_embedding_kernel" in open_kernels(page)


def test_every_chart_gives_tips_to_the_keys(page):
    for chart in page.locator(".stage").all():
        chart.locator(":scope > svg").focus()
        tips = set()
        for key in ("ArrowRight", "ArrowRight", "ArrowDown"):
            page.keyboard.press(key)
            tips.add(chart.locator(".tip:visible").text_content())
        assert len(tips) > 1


def test_a_search_is_kept_in_the_address(page):
    section(page, TREE).locator("input").fill("Sampler")
    page.reload()
    page.wait_for_selector("body[data-drawn]")
    assert names(section(page, TREE))[-1] == "Sampler" and section(page, TREE).locator(".hit").count() == 1


def test_a_name_has_one_figure_in_every_chart(page):
    rows = section(page, "Device time by module (self), per step").locator(".row")
    listed = {cells[0]: cells[4] for cells in (row.locator("td").all_text_contents() for row in rows.all())}
    bars = section(page, "From baseline to candidate: wall time per step")
    drawn = dict(zip(*(bars.locator(part).all_text_contents() for part in (".y.tick", ".value")), strict=True))
    shared = drawn.keys() & listed.keys()
    assert len(shared) > 3 and all(drawn[name] == listed[name] for name in shared)
    # Its collective makes it slower in all, though its matmul is faster.
    assert listed["Qwen3MLP/RowParallelLinear"].startswith("+")
    assert drawn["Qwen3MLP/RowParallelLinear, compute only"].startswith("-")

    icicle = section(page, "Where the difference lies, forward, per step")
    for box in icicle.locator("script").evaluate("data => JSON.parse(data.textContent).boxes"):
        assert box["text"] == listed.get(box["label"]) or box["text"].endswith(" with children")


def test_kernels_are_saved_whole(page):
    with page.expect_download() as saving:
        section(page, TREE).get_by_role("button", name="Save kernels").click()
    saved = list(csv.DictReader(saving.value.path().read_text("utf-8-sig").splitlines()))
    result = report(*DEMO)
    assert {row["candidate kernel"] for row in saved} - {""} == {
        row["candidate_kernel"] for row in result["tables"]["kernels"]
    } - {None}
    total_ns = sum(float(row["candidate time (ns)"] or 0) for row in saved)
    assert total_ns == pytest.approx(result["summary"]["candidate_ns"])


def test_the_page_has_no_backticks_and_names_no_table_of_the_terminal(page):
    text = page.locator("main").inner_text()
    assert "`" not in text and "--table" not in text and page.locator("code").count()


@pytest.mark.parametrize("command", ["advise", "calibrate"])
def test_the_step_that_is_drawn_has_the_stall_of_the_finding(browser, tmp_path, command):
    def job(stalls):
        def step(scene):
            with scene.range("op", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"):
                scene.wait(next(stalls))
            with scene.module("Model"):
                scene.leaf("Linear", 1000)

        return repeated(step, 9)

    steady, stalling = (
        kineto(tmp_path / name, job(iter(stalls))) for name, stalls in (("a", [5] * 9), ("b", [5, 5, 3000] * 3))
    )
    baseline = ["--baseline", steady] if command == "calibrate" else []
    run(command, *baseline, stalling, "-o", path := tmp_path / "r.html")
    with opened(browser, path) as page:
        chart = page.locator("section", has=page.locator(".spans"))
        assert "3 of 9 steps" in chart.locator("h2").text_content()
        assert ": 4.0" in chart.locator(".heading").last.text_content()
