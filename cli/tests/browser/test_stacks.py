"""The tables' stacks, and the address map that leads to them."""

import re
from pathlib import Path

from playwright.sync_api import expect
from support import MIB, SNAPSHOT, Frame, Open, alloc, point, press, snapshot


def deep(frames: int, name: str = "_call_impl") -> list[Frame]:
    library = "/venv/site-packages/torch/nn/modules/module.py"
    inner = [(library, line, name) for line in range(frames - 2)]
    return [*inner, ("model.py", 21, "forward"), ("main.py", 5, "<module>")]


def test_a_whole_stack_opens_is_copied_and_closes(explain: Open, tmp_path: Path) -> None:
    page = explain(snapshot(tmp_path / "deep.pickle", [alloc(MIB, MIB, *deep(60))]))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    frames = page.locator("tbody li:visible")
    page.locator("tbody summary").click()
    page.mouse.move(0, 0)
    expect(frames).to_have_count(60)
    expect(page.locator("tbody .own")).to_have_text(["model.py:21 forward", "main.py:5 <module>"])
    press(page, "Tab Enter")
    expect(page.locator("tbody .copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()").splitlines() == frames.all_inner_texts()
    press(page, "Escape")
    expect(frames).to_have_count(0)
    expect(page.locator("tbody summary")).to_be_focused()


def test_a_huge_stack_keeps_both_ends_and_counts_the_rest(explain: Open, tmp_path: Path) -> None:
    page = explain(snapshot(tmp_path / "deep.pickle", [alloc(MIB, MIB, *deep(500, "f" * 200))]))
    frames = page.locator("tbody li").all_text_contents()
    assert "module.py:0 f" in frames[0] and frames[-1] == "main.py:5 <module>"
    assert f"… at least {501 - len(frames)} frames left out" in frames


def test_the_map_answers_a_mouse(explain: Open) -> None:
    page = explain(SNAPSHOT)
    tip, block = page.locator("#tip"), page.locator(".map [data-row='0'] rect").first
    block.hover()
    expect(tip).to_contain_text(re.compile(r"78.12 MiBAt 0x7f\w+.*train.py:10"))
    page.mouse.move(0, 0)
    expect(tip).to_be_hidden()
    block.click()
    tip.get_by_text("Show stack").click()
    expect(page.locator("tr[data-row='0'] ol")).to_be_visible()
    page.locator("tr[data-row='1']").hover()
    expect(page.locator(".map [data-row]:not(.dim)")).to_have_attribute("data-row", "1")


def test_the_map_answers_a_finger(explain: Open) -> None:
    page = explain(SNAPSHOT, reader="phone")
    page.touchscreen.tap(*point(page.locator(".fill.idle rect").last))
    expect(page.locator("#tip")).to_contain_text("in an empty segment")
    page.locator("#tip").get_by_text("Close").tap()
    expect(page.locator("#tip")).to_be_hidden()


def test_keys_lead_from_the_map_to_a_folded_row(explain: Open, tmp_path: Path) -> None:
    blocks = (alloc(n * 40 * MIB, (40 - n) * MIB, ("a.py", n, "f")) for n in range(1, 21))
    page = explain(snapshot(tmp_path / "many.pickle", blocks))
    expect(page.locator("tbody tr:visible")).to_have_count(12)
    page.locator(".map .plot").focus()
    press(page, "ArrowRight")
    expect(page.locator("#status")).to_contain_text("A block of 39 MiB")
    press(page, "End Enter")
    expect(page.locator("tbody li:visible")).to_have_text("a.py:20 f")
    expect(page.locator("tbody tr:visible")).to_have_count(20)
