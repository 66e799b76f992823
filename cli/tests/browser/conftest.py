"""One Chromium for all tests of `tightfit explain --report`. scripts/browser.sh runs them."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import pytest
from playwright.sync_api import Browser, Page, expect, sync_playwright
from support import ROOT, Open, Write

READERS: dict[str, dict[str, Any]] = {
    "desktop": {"viewport": {"width": 1120, "height": 900}},
    "phone": {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True},
    "no scripts": {"java_script_enabled": False},
}


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "put chromium on PATH, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="session")
def write(tmp_path_factory: pytest.TempPathFactory) -> Write:
    """Writes the page for these arguments, once."""

    @cache
    def page_for(*arguments: str | Path) -> Path:
        out = tmp_path_factory.mktemp("page") / "page.html"
        command = os.environ.get("TIGHTFIT_COMMAND", ROOT / "target/debug/tightfit")
        subprocess.run([command, "explain", *arguments, "--report", out], check=True)
        return out

    return page_for


@pytest.fixture(scope="session")
def noise() -> list[object]:
    return []


@pytest.fixture(scope="session")
def tabs(browser: Browser, noise: list[object]) -> dict[str, Page]:
    """One for each kind of reader, as a new one takes longer than most tests."""
    tabs = {reader: browser.new_page(**options) for reader, options in READERS.items()}
    for page in tabs.values():
        page.set_default_timeout(10_000)
        page.on("pageerror", lambda error: noise.append(error))
        page.on("console", lambda message: noise.append(message.text))
        page.on("dialog", lambda dialog: (noise.append(dialog.message), dialog.dismiss())[1])
        page.on("request", lambda r: None if r.is_navigation_request() else noise.append(r.url))
    return tabs


@pytest.fixture
def explain(tabs: dict[str, Page], write: Write, noise: list[object]) -> Iterator[Open]:
    """Opens a file's page. Any error, dialog or request for another file fails the test."""

    def open_page(*arguments: str | Path, reader: str = "desktop", dark: bool = False) -> Page:
        page = tabs[reader]
        page.emulate_media(color_scheme="dark" if dark else "light")
        if reader == "desktop":
            page.mouse.move(0, 0)
        page.goto(write(*arguments).as_uri())
        if reader != "no scripts":
            expect(page.locator(".plot:empty")).to_have_count(0)
        return page

    noise.clear()
    yield open_page
    assert noise == []
