"""Whole pages from real commands, each on a phone and a laptop, in light and dark."""

import re

import pytest

from support import SAMPLES, chinese_pair, run
from support.match import entry, write_recorder
from support.outputs import opened
from support.pages import boxes, drag, names, section, ticks, tip_at

pytestmark = pytest.mark.xdist_group("browser")

HEIGHT = 844
TREE = "Modules and their kernels, forward, per step"
SETTLED = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
# The figures that reach beyond the window, or beyond anything that holds them.
CLIPPED = """all => all.filter(figure => {
  const range = document.createRange();
  range.selectNodeContents(figure);
  const lines = range.getClientRects(), own = range.getBoundingClientRect();
  const holders = [figure.closest("td, .stage"), figure.closest(".scroll"), document.documentElement].filter(Boolean);
  const isInside = ({left, right}) => left - 1 <= own.left && own.right <= right + 1;
  return lines.length > 1 || !holders.every(holder => isInside(holder.getBoundingClientRect()));
}).map(figure => figure.textContent)"""
COLOURS = """all => all.map(text => {
  let under = text;
  while (getComputedStyle(under).backgroundColor === "rgba(0, 0, 0, 0)") under = under.parentElement;
  return [getComputedStyle(text)[text.ownerSVGElement ? "fill" : "color"], getComputedStyle(under).backgroundColor];
})"""
# The lanes of the cross and the tint, the fault's label, and the lanes at both ends of each arc.
BY_LANE = """chart => {
  const all = selector => [...chart.querySelectorAll(selector)];
  const middle = mark => mark.getBBox().y + mark.getBBox().height / 2;
  const lane = y => all(".y.tick").findIndex(tick => Math.abs(middle(tick) - y) < 3);
  return {
    marked: all(".cross, .faulty").map(middle).map(lane),
    faults: all(".fault").map(label => label.textContent),
    arcs: all(".awaited").map(arc => [0, arc.getTotalLength()].map(at => lane(arc.getPointAtLength(at).y))),
  };
}"""


def looks(page):
    """Both widths in both schemes. The present width comes first, since a change of it draws everything again."""
    for width in sorted((1280, 390), key=lambda width: width != page.viewport_size["width"]):
        page.set_viewport_size({"width": width, "height": HEIGHT})
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            page.evaluate(SETTLED)
            yield width, scheme


def luminance(colour):
    """As WCAG defines it."""
    parts = [int(part) / 255 for part in re.findall(r"\d+", colour)]
    red, green, blue = (part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.fixture(scope="module")
def page(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    run(*chinese_pair.arguments(folder), "-o", folder / "r.html")
    with opened(browser, folder / "r.html") as shown:
        yield shown


def test_the_first_screen_answers_before_any_table(page):
    verdict, where = page.locator("h1").text_content(), page.locator(".answer dd").first.text_content()
    assert re.match(
        r"The candidate takes 2\d\.\d% longer\. Wall time per step goes from 7\.5\d ms to 9\.6\d ms", verdict
    )
    assert "Device time: 注意力 +4.00 ms, 前馈网络 -2.00 ms" in where
    assert "注意力" in page.locator("ol b").first.text_content()
    for _ in looks(page):
        page.evaluate("scrollTo(0, 0)")
        assert boxes(page, ".advice")["bottom"][0] < min(HEIGHT, boxes(page, "table")["top"].min())


def test_no_figure_is_clipped_and_all_text_stands_out(page):
    figures = page.locator("td.number, .value, .figure, .unbroken")
    assert figures.count() > 60
    for width, scheme in looks(page):
        assert figures.evaluate_all(CLIPPED) == []
        assert page.evaluate("document.documentElement.scrollWidth") == width
        texts = page.locator("h1, h2, p, dt, dd, th, td.number, .name, summary, input, .tick, .value")
        for ink, paper in {tuple(map(luminance, pair)) for pair in texts.evaluate_all(COLOURS)}:
            assert (paper < 0.1) == (scheme == "dark")
            assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 4.5


def test_colour_is_not_the_only_sign_of_slower_or_faster(page):
    icicle = section(page, "Where the difference lies, forward, per step")
    for _ in looks(page):
        for tone, sign in (("bad", "+"), ("good", "-")):
            assert {text[0] for text in page.locator(f"td.number.{tone}").all_text_contents()} == {sign}
        striped = icicle.locator(".box:has(.stripes)").evaluate_all("all => all.map(box => box.ariaLabel)")
        assert striped == ["前馈网络"]
        image = "bar => getComputedStyle(bar).backgroundImage"
        assert [page.locator(f".bar.{tone} div").first.evaluate(image)[:4] for tone in ("bad", "good")] == [
            "none",
            "repe",
        ]


def test_long_names_show_where_they_differ_and_can_be_copied_whole(page):
    tree = section(page, TREE)
    search = tree.locator("input")
    for _ in looks(page):
        search.fill("epilogue")
        cells = tree.locator(".details .row > td:nth-child(2)")
        shown = cells.locator(".name").all_text_contents()
        assert sorted(re.findall(r"….*(tile\d+).*…", name)[0] for name in shown) == ["tile128", "tile64"]
        for button in ("more", "copy"):
            cells.first.get_by_text(button, exact=True).click(force=True)
        whole = cells.first.locator(".name").text_content()
        assert whole in chinese_pair.LONG_KERNELS
        assert tree.locator(".details td.number").evaluate_all(CLIPPED) == []
        search.fill("")
        search.press("Control+v")
        assert search.input_value() == whole
    search.fill("")


def test_a_hit_shows_under_its_parents_and_missing_values_sort_last(page):
    tree = section(page, TREE)
    for _ in looks(page):
        tree.locator("input").fill("前馈")
        assert names(tree) == ["Model", "Layer", "前馈网络"]
        assert tree.locator(".hit > :first-child .name").all_text_contents() == ["前馈网络"]
        tree.locator("input").fill("")
        for order in (["前馈网络", "注意力"], ["注意力", "前馈网络"]):
            tree.locator(".widget > .scroll > table > thead").get_by_text("baseline").dispatch_event("click")
            assert names(tree) == ["Model", "Layer", *order, "Cast"]


def test_the_step_is_to_scale_zooms_and_leads_to_kernels(page):
    chart = section(page, "One typical step")
    for _ in looks(page):
        chart.locator(".stage").scroll_into_view_if_needed()
        labels = boxes(chart, ".y.tick").assign(text=chart.locator(".y.tick").all_text_contents())
        # The second of each label is the candidate's.
        y = dict(zip(labels["text"], labels["y"], strict=True))
        whole = ticks(chart, "x")
        last = list(whole)[-1]
        zero = boxes(chart, ".heading")["left"][0]
        ms = (boxes(chart, ".x.rule")["x"].iloc[-1] - zero) / float(last.removesuffix(" ms"))
        assert tip_at(chart, zero + 8.6 * ms, y["idle, rank 1"])[1].startswith("1.0")
        assert tip_at(chart, zero + 8.6 * ms, y["comm, rank 0"])[1].startswith("1.50 ms")

        second_attention = zero + 5.5 * ms, y["kernels"] - (y["comm, rank 0"] - y["kernels"])
        name, length = tip_at(chart, *second_attention)
        assert name == "注意力" and length.startswith("3.00 ms, from 4.0")
        page.mouse.click(*second_attention)
        before, after = boxes(chart, ".chosen").itertuples()
        assert after.left == pytest.approx(before.left, abs=1)
        assert after.width / before.width == pytest.approx(3, rel=0.05)
        kernels = chart.locator(".kernels .row > :is(:first-child, :last-child)").all_text_contents()
        assert kernels == ["candidate", "3.00 ms"] * 2 + ["baseline", "1.00 ms"] * 2

        chart.locator(".reset").dispatch_event("click")
        assert ticks(chart, "x") == whole and not chart.locator(".kernels .row").count()
        drag(chart, (zero + 3.2 * ms, y["kernels"]), (zero + 3.8 * ms, y["kernels"]))
        assert "前馈网络" in chart.locator(".span").all_text_contents() and last not in ticks(chart, "x")
        chart.locator(".reset").dispatch_event("click")


def chain_of_waits(folder):
    """Rank 0 waits for rank 1, which waits for rank 2, which has stopped. Rank 3 has no part in it."""
    done = entry("nccl:barrier", "0", 1, state="completed", retired=True)
    first, second = (entry("nccl:all_reduce", group, 1) for group in "12")
    ranks = {0: [done, first], 1: [done, second], 2: [done], 3: [done]}
    return write_recorder(folder, ranks, {"0": range(4), "1": [0, 1], "2": [1, 2]})


@pytest.mark.slow
def test_the_picture_of_match_shows_what_its_text_says(browser, tmp_path):
    jobs = [
        (SAMPLES / "gloo/dead_rank/msprobe", "(died)", {(0, 2), (1, 2), (3, 2)}),
        (SAMPLES / "gloo/nan_spread/msprobe", "Torch.log.0.forward", set()),
        (chain_of_waits(tmp_path / "hang"), "(no call)", {(0, 1), (1, 2)}),
    ]
    (path := tmp_path / "r.html").write_text('<link rel="icon" href="data:,">.')
    with opened(browser, path, ready="body") as page:
        for dumps, fault, waits in jobs:
            run("match", dumps, "--jobs", 1, "-o", path)
            page.reload()
            assert page.locator("h1").text_content().startswith("Rank 2 ")
            for _ in looks(page):
                drawn = page.locator(".framed").evaluate(BY_LANE)
                assert drawn["marked"] == [2, 2] and drawn["faults"] == [fault]
                assert set(map(tuple, drawn["arcs"])) == waits
                assert page.locator(".fault").evaluate_all(CLIPPED) == []
