"""Reading the timeline and zooming into it, by mouse, keyboard and touch."""

import random
import re
import time
from collections.abc import Sequence
from pathlib import Path

import pytest
from playwright.sync_api import Page, expect
from support import LONG_LOG, MIB, SNAPSHOT, Open, Write, log, point, press

OPERATIONS = 68_793
PLOT = ".timeline .plot"


def shown(page: Page) -> tuple[float, float]:
    """The range on view, in shares of the long log."""
    numbers = re.findall(r"\d+", page.inner_text(".range").replace(",", ""))
    assert int(numbers[-1]) == OPERATIONS
    return (int(numbers[0]) / OPERATIONS, int(numbers[1]) / OPERATIONS) if numbers[1:] else (0, 1)


def about(start: float, end: float) -> object:
    return pytest.approx((start, end), abs=0.01)


def swipe(page: Page, *paths: Sequence[tuple[int, int]]) -> None:
    """Each finger flicks from one pixel to another. Its events say when they happened, so the
    browser sees the same speed however busy the machine is."""
    session = page.context.new_cdp_session(page)
    began = time.time()
    for frame, kind in enumerate(["touchStart", *["touchMove"] * 4, "touchEnd"]):
        points = [
            {"x": x + frame / 4 * (to_x - x), "y": y + frame / 4 * (to_y - y)}
            for (x, y), (to_x, to_y) in paths
            if kind != "touchEnd"
        ]
        event = {"type": kind, "touchPoints": points, "timestamp": began + frame / 120}
        session.send("Input.dispatchTouchEvent", event)


def touch(page: Page, *fingers: tuple[float, float], on: str = PLOT) -> None:
    """Each finger slides from one share of the width to another."""
    swipe(page, *([point(page.locator(on), share) for share in finger] for finger in fingers))


def test_the_marks_give_their_own_figures(explain: Open) -> None:
    page = explain(*LONG_LOG)
    x, y = point(page.locator(".peak .stem"))
    for beside in [-3, 0, 3]:
        page.mouse.move(0, 0)
        page.mouse.move(x + beside, y)
        expect(page.locator("#tip")).to_contain_text("of the logrequested 12.35 GiB")
        expect(page.locator("#tip")).to_contain_text("asked for 1.49 GiBlive 10.86 GiB")
    expect(page.locator(f"{PLOT} .label")).to_have_text(
        ["device: 12 GiB", "peak: 12.35 GiB", "failure: +1.49 GiB"]
    )


def test_a_click_pins_the_details_until_escape(explain: Open) -> None:
    page = explain(SNAPSHOT)
    tip = page.locator("#tip")
    page.mouse.click(*point(page.locator(PLOT), 0.3))
    pinned = tip.inner_text()
    assert re.search(r"At event \d+ of the snapshot\s+requested\s.*MiB", pinned)
    page.mouse.move(*point(page.locator(PLOT), 0.1))
    tip.locator("div").first.click(click_count=3)
    assert page.evaluate("getSelection().toString()").strip() == pinned.splitlines()[0]
    press(page, "Escape")
    expect(tip).to_be_hidden()


def test_a_mouse_zooms(explain: Open) -> None:
    page = explain(*LONG_LOG)
    plot = page.locator(PLOT)
    page.mouse.move(*point(plot, 0.6))
    page.mouse.down()
    page.mouse.move(*point(plot, 0.2), steps=2)
    page.mouse.up()
    assert shown(page) == about(0.2, 0.6)
    page.get_by_label("Later").click()
    assert shown(page) == about(0.4, 0.8)
    page.mouse.click(*point(page.locator(".overview"), 0.3))
    assert shown(page) == about(0.1, 0.5)
    page.mouse.move(*point(plot, 0.25))
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.evaluate("new Promise(requestAnimationFrame)")
    assert shown(page) == about(0.15, 0.35)
    page.mouse.dblclick(*point(plot))
    assert shown(page) == (0, 1)


def test_keys_read_and_zoom_to_single_operations(explain: Open) -> None:
    page = explain(*LONG_LOG)
    tip = page.locator("#tip")
    press(page, "Tab Tab Tab Tab Tab Tab")
    expect(page.locator(PLOT)).to_be_focused()
    press(page, "Home PageDown Shift+PageDown Shift+PageDown Enter")
    assert shown(page) == about(0.1, 0.305)
    press(page, "0 p")
    expect(page.locator("#status")).to_contain_text("requested 12.35 GiB")
    press(page, "+ + + + + + + + + ArrowLeft")
    expect(tip).to_contain_text("At line 35070 of the logrequested 10.86 GiB")
    press(page, "Escape")
    expect(tip).to_be_hidden()
    press(page, "0")
    assert shown(page) == (0, 1)


def test_fingers_read_and_zoom(explain: Open) -> None:
    page = explain(*LONG_LOG, reader="phone")
    x, y = point(page.locator(".peak .stem"))
    page.touchscreen.tap(x + 10, y)
    expect(page.locator("#tip")).to_contain_text("requested 12.35 GiB")
    touch(page, (0.4, 0.1), (0.6, 0.9))
    assert shown(page) == about(0.375, 0.625)
    touch(page, (0.2, 0.6))
    assert shown(page) == about(0.425, 0.525)


@pytest.mark.parametrize(
    ("on", "fingers"),
    [(PLOT, [(0.2, 0.6)]), (PLOT, [(0.1, 0.5), (0.3, 0.9)]), (".overview", [(0.2, 0.6)])],
)
def test_the_tap_after_a_flick_is_not_lost(
    explain: Open, on: str, fingers: list[tuple[float, float]]
) -> None:
    page = explain(*LONG_LOG, reader="phone")
    page.get_by_label("Zoom in").tap()
    touch(page, *fingers, on=on)
    page.get_by_label("Zoom to the failure").tap()
    expect(page.locator(".range")).to_contain_text(re.compile(r"34,970\D+35,169"))


def test_a_finger_on_the_plot_still_scrolls_the_page(explain: Open) -> None:
    page = explain(*LONG_LOG, reader="phone")
    path = [point(page.locator(PLOT), 0.5, 0.9), point(page.locator(PLOT), 0.6, 0.1)]
    before = page.evaluate("scrollY")
    swipe(page, path)
    page.wait_for_function("before => scrollY > before", arg=before)
    assert shown(page) == (0, 1)


def test_noise_gets_fewer_columns_and_keeps_its_spike(
    explain: Open, write: Write, tmp_path: Path
) -> None:
    sizes = random.Random(1).choices(range(1, 1 << 44), k=80_000)
    sizes[-1] = 1 << 58
    rows = [("allocate", (at + 1) << 44, size) for at, size in enumerate(sizes)]
    file = log(tmp_path / "noise.csv", rows + [("free", *row[1:]) for row in reversed(rows)])
    assert write(file).stat().st_size < 1.1 * MIB
    page = explain(file)
    page.locator(PLOT).focus()
    press(page, "p + + + + + + + + + + ArrowRight")
    expect(page.locator("#tip")).to_contain_text("Operations 80,004 to 80,007")
    assert page.locator(".curve.most").evaluate("e => e.getBBox().height") > 0.25
