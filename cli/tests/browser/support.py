"""The files that the tests open, and ways to look at a page."""

import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from playwright.sync_api import Locator, Page

ROOT = Path(__file__).resolve().parents[3]
SNAPSHOT = ROOT / "traces/mlp-snapshot.pickle"
LONG_LOG = (ROOT / "traces/gpt2-varlen.csv.gz", "--limit", "12GiB")
MIB = 1 << 20

Open = Callable[..., Page]
Write = Callable[..., Path]
Frame = tuple[str, int, str]


def alloc(address: int, size: int, *stack: Frame) -> dict[str, Any]:
    frames = [{"filename": file, "line": line, "name": name} for file, line, name in stack]
    return {"action": "alloc", "addr": address, "size": size, "frames": frames}


def snapshot(file: Path, history: Iterable[dict[str, Any]]) -> Path:
    file.write_bytes(pickle.dumps({"segments": [], "device_traces": [list(history)]}))
    return file


def log(file: Path, rows: Iterable[tuple[str, int, int]]) -> Path:
    lines = (f"{action},{address:#x},{size},0\n" for action, address, size in rows)
    file.write_text("Action,Pointer,Size,Stream\n" + "".join(lines))
    return file


def point(target: Locator, across: float = 0.5, down: float = 0.5) -> tuple[int, int]:
    """A pixel of the window, by its shares of the target's width and height."""
    box = target.evaluate(
        "e => { e.scrollIntoView({ block: 'nearest' }); return e.getBoundingClientRect().toJSON() }"
    )
    return round(box["x"] + across * box["width"]), round(box["y"] + down * box["height"])


def press(page: Page, keys: str) -> None:
    for key in keys.split():
        page.keyboard.press(key)
