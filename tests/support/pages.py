"""Finding and measuring things on a page in the browser."""

import re

import pandas as pd


def section(page, title):
    return page.locator(f'section:has(> h2:text-is("{title}"))')


def names(grid):
    return grid.locator(".widget > .scroll > table > tbody > .row > td:first-child > .name").all_text_contents()


def boxes(chart, selector):
    """Where the browser has put each element, in pixels."""
    found = chart.locator(selector).evaluate_all("all => all.map(one => one.getBoundingClientRect().toJSON())")
    return pd.DataFrame(found).eval("x = left + width / 2").eval("y = top + height / 2")


def ticks(chart, side):
    """The pixel of each label on an axis."""
    return dict(
        zip(chart.locator(f".{side}.tick").all_text_contents(), boxes(chart, f".{side}.tick")[side], strict=True)
    )


def tip_at(chart, x, y):
    chart.page.mouse.move(x, y)
    return chart.locator(".tip:visible div").all_text_contents()


def colour_at(chart, x, y):
    fill = chart.page.evaluate("([x, y]) => getComputedStyle(document.elementFromPoint(x, y)).fill", [x, y])
    return [float(part) for part in re.findall(r"[\d.]+", fill)]


def drag(chart, start, end):
    chart.page.mouse.move(*start)
    chart.page.mouse.down()
    chart.page.mouse.move(*end)
    chart.page.mouse.up()
