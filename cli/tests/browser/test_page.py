"""What the page says: on a screen, on a phone, on paper and without scripts."""

import pickle
import re
from pathlib import Path

import pypdfium2
import pytest
from playwright.sync_api import Page, expect
from support import LONG_LOG, MIB, SNAPSHOT, Open, alloc, log, point, snapshot


def luminance(page: Page, selector: str, style: str) -> float:
    colour = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{style}")
    channels = [((int(c) / 255 + 0.055) / 1.055) ** 2.4 for c in re.findall(r"\d+", colour)[:3]]
    return float(sum(c * w for c, w in zip(channels, [0.2126, 0.7152, 0.0722], strict=True)))


@pytest.mark.parametrize("dark", [False, True])
def test_it_follows_the_colour_scheme_and_stays_legible(explain: Open, dark: bool) -> None:
    page = explain(SNAPSHOT, dark=dark)
    ground = luminance(page, "body", "backgroundColor")
    assert ground < 0.1 if dark else ground > 0.9
    for selector, style in [("h1", "color"), ("td", "color"), ("dt", "color"), ("text", "fill")]:
        low, high = sorted([ground, luminance(page, selector, style)])
        assert (high + 0.05) / (low + 0.05) >= 4.5, selector


def test_it_draws_the_curves_in_their_order(explain: Open) -> None:
    page = explain(SNAPSHOT)
    requested, original, tightfit = (
        page.locator(f".curve.{key}").evaluate("e => e.getBBox().y")
        for key in ["most", "reserved", "tightfit"]
    )
    assert original < tightfit < requested


def test_without_scripts_only_the_charts_are_missing(explain: Open) -> None:
    page = explain(SNAPSHOT, reader="no scripts")
    expect(page.locator("h1")).to_have_text("A request could never fit")
    page.locator("tbody summary").first.click()
    shown = page.inner_text("body")
    for words in ["4 TiB could never fit", "What to do", "346.00 MiB", "container.py:253"]:
        assert words in shown
    expect(page.locator(".advice li").first).to_contain_text("check the sizes", ignore_case=True)
    expect(page.locator("button:visible, svg:visible")).to_have_count(0)


@pytest.mark.parametrize("reader", ["desktop", "no scripts"])
def test_names_stay_text(explain: Open, tmp_path: Path, reader: str) -> None:
    name = "\"'></script><img src=x onerror=alert(1)><!--<script>&amp;"
    block = alloc(MIB, MIB, ("a.py", 1, name))
    history = [block, {"action": name}, block | {"action": "oom", "device_free": 0}]
    file = snapshot(tmp_path / "<img src=x onerror=alert(2)>.pickle", history)
    page = explain(file, reader=reader)
    expect(page.locator("#name")).to_have_text(file.name)
    assert page.title().startswith(file.name)
    for selector in [".remarks", "tbody .name", "tbody li", ".moment.failure summary"]:
        expect(page.locator(selector)).to_contain_text(name)
    if reader == "desktop":
        for chart in [".timeline .plot", ".map .plot"]:
            page.mouse.move(*point(page.locator(chart), 0.4))
            expect(page.locator("#tip")).to_contain_text(name)
    expect(page.locator("img")).to_have_count(0)
    expect(page.locator("script")).to_have_count(1)


def test_a_line_is_said_to_be_the_logs(explain: Open) -> None:
    shown = explain(*LONG_LOG).inner_text("body")
    assert set(re.findall(r"line \d+.{0,11}", shown)) == {"line 35071 of the log"}


def test_the_map_agrees_with_the_card_about_holes(explain: Open) -> None:
    page = explain(SNAPSHOT)
    expect(page.locator(".map h2")).to_contain_text("original run")
    expect(page.locator(".cards > div", has_text="holes")).to_contain_text("31.99 MiB")
    expect(page.locator(".map .legend")).to_contain_text("holes: 31.99 MiBempty segments: 182 MiB")
    widths = "all => all.reduce((sum, e) => sum + e.getBBox().width, 0)"
    holes, idle = (page.locator(f".fill.{k} rect").evaluate_all(widths) for k in ["hole", "idle"])
    assert holes / idle == pytest.approx(31.99 / 182, rel=0.01)


def test_a_phone_gives_names_the_whole_width(explain: Open) -> None:
    page = explain(SNAPSHOT, reader="phone")
    page.locator("tbody summary").first.tap()
    expect(page.locator("tbody li").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert min(page.locator("tbody th").evaluate_all("all => all.map(e => e.offsetWidth)")) > 320


def test_print_has_whole_charts_with_their_keys_and_the_stacks(explain: Open) -> None:
    sheets = list(pypdfium2.PdfDocument(explain(SNAPSHOT, dark=True).pdf(format="A4")))
    words = " ".join(sheet.get_textpage().get_text_bounded() for sheet in sheets)
    assert "container.py:253" in words and "Copy" not in words

    def colours(text: str, left: float, right: float, below: float = 0) -> set[bytes]:
        """In a row of pixels, placed in points from where the text starts."""
        sheet = next(s for s in sheets if s.get_textpage().search(text).get_next())
        start, _ = sheet.get_textpage().search(text).get_next()
        x, bottom, _, top = sheet.get_textpage().get_charbox(start, loose=True)
        image = sheet.render(rev_byteorder=True)
        row = round(sheet.get_height() - (bottom + top) / 2 + below) * image.stride
        columns = range(round(x + left), min(image.width, round(x + right)))
        return {bytes(image.buffer[row + image.n_channels * at :][:3]) for at in columns}

    blue, purple, red = (bytes.fromhex(colour) for colour in ["3572c6", "9566c9", "bf2e2e"])
    assert blue in colours("train.py:10", -14, 0)
    # The failed request's bar is at the timeline's right edge, and a purple block ends the map.
    assert red in colours("All 167 operations", 500, 600, below=80)
    assert purple in colours("Where the job's own allocator", 500, 600, below=-16)


def test_a_job_with_nothing_live_still_draws(explain: Open, tmp_path: Path) -> None:
    page = explain(log(tmp_path / "log.csv", [("allocate failure", 0, 4096)]))
    expect(page.locator(".timeline .plot")).to_contain_text("failure: +4 KiB")


def test_a_snapshot_without_a_history_has_no_timeline(explain: Open, tmp_path: Path) -> None:
    block = {"size": MIB, "requested_size": MIB, "state": "active_allocated"}
    segment = {"device": 0, "address": MIB, "total_size": MIB, "stream": 0, "blocks": [block]}
    file = tmp_path / "segments.pickle"
    file.write_bytes(pickle.dumps([segment]))
    expect(explain(file).locator("section h2")).to_have_text(
        ["Address map of the original run, at the peak", "Live at the peak"]
    )


def test_a_table_of_lifetimes_has_no_map(explain: Open, tmp_path: Path) -> None:
    file = tmp_path / "lifetimes.csv"
    file.write_text("start,end,size\n0,3,4096\n1,2,1024\n")
    page = explain(file)
    expect(page.locator(".timeline .plot")).to_contain_text("peak: 5 KiB")
    expect(page.locator(".map")).to_have_count(0)


def test_the_text_of_an_error_gets_a_bar_of_the_device(explain: Open, tmp_path: Path) -> None:
    file = tmp_path / "error.txt"
    file.write_text(
        "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 24.00 GiB total capacity; "
        "16.00 GiB already allocated; 1.00 GiB free; 22.00 GiB reserved in total by PyTorch)"
    )
    page = explain(file, reader="no scripts")
    expect(page.locator("h1")).to_have_text("Memory is fragmented")
    expect(page.locator(".legend")).to_contain_text("live blocks: 16 GiB")
    widths = page.locator(".parts span").evaluate_all("all => all.map(e => e.offsetWidth)")
    assert [24 * width / sum(widths) for width in widths] == pytest.approx([16, 6, 1, 1], abs=0.1)


def test_two_runs_show_what_changed_on_one_scale(explain: Open, tmp_path: Path) -> None:
    def run(name: str, *sizes: int) -> Path:
        blocks = (alloc(n << 30, s * MIB, ("a.py", n, "<b>")) for n, s in enumerate(sizes, 1))
        return snapshot(tmp_path / name, blocks)

    page = explain(
        run("<i>old", 100, 300, 8), "--against", run("new", 120, 76, 8), "--limit", "450MiB"
    )
    expect(page.locator("h1")).to_have_text("The peak fell by 204 MiB")
    expect(page.locator(".side").first).to_contain_text("Before · <i>old")
    expect(page.locator("tbody .name")).to_have_text(["a.py:2 <b>", "a.py:1 <b>", "all others"])
    expect(page.locator(".change")).to_have_text(["-224 MiB", "+20 MiB", "0 B"])
    heights = "all => all.map(e => 1 - e.getBBox().y)"
    before, after = page.locator(".curve.most").evaluate_all(heights)
    assert before / after == pytest.approx(2, rel=0.001)
