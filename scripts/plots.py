"""Draw docs/overflow.png: a bundled trace under a limit below its peak, without and with overflow.

The curve is the trace's own live memory. What tightfit does with the job comes from running
`tightfit replay` on the simulated GPU. Needs matplotlib.
"""

import argparse
import csv
import gzip
import importlib
import io
import json
import subprocess
import sys
from itertools import accumulate
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TRACE = ROOT / "traces/gpt2-varlen.csv.gz"
PICTURE = ROOT / "docs/overflow.png"
GIB = 1 << 30
# In GiB. The README's caption repeats the command.
LIMIT, OVERFLOW = 11, 2
# A peak lasts for a few operations, so each column shows the most of this many.
COLUMN = 500
BLUE, ORANGE, RED, GREY = "#3b76b8", "#e08a00", "#c62828", "#555555"

# matplotlib is imported by name, so that this file has the same types where it is not installed.
Axes = Any


def live_memory() -> list[float]:
    """The GiB that the job holds after each of its allocations and frees."""
    signs = {"allocate": 1, "free": -1}
    with gzip.open(TRACE, "rt", encoding="utf-8") as file:
        changes = [signs[row["Action"]] * int(row["Size"]) for row in csv.DictReader(file)]
    return [size / GIB for size in accumulate(changes)]


def replay(command: str) -> dict[str, Any]:
    """The report of one pass with overflow. Exits if the job does not finish."""
    options = f"--device mock --limit {LIMIT}GiB --overflow {OVERFLOW}GiB --passes 1 --json"
    ran = subprocess.run([command, "replay", TRACE, *options.split()], stdout=subprocess.PIPE)
    if ran.returncode:
        sys.exit("the job did not finish with overflow")
    report: dict[str, Any] = json.loads(ran.stdout)
    return report


def draw_job(axes: Axes, title: str, live: list[float], length: int) -> None:
    starts = range(0, len(live), COLUMN)
    most = [max(live[start : start + COLUMN]) for start in starts]
    for color, heights in [(ORANGE, most), (BLUE, [min(size, LIMIT) for size in most])]:
        axes.stairs(heights, [*starts, len(live)], color=color, fill=True, antialiased=False)
    axes.axhline(LIMIT, color=GREY, linestyle="--", linewidth=1)
    axes.set_title(title, loc="left", fontweight="bold")
    axes.set(xlim=(0, length), ylim=(0, LIMIT * 1.45), xlabel="allocations and frees")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xticks(range(0, length, 20_000))
    axes.set_yticks(range(0, LIMIT + 2, 4))
    axes.spines[["top", "right"]].set_visible(False)


def draw(live: list[float], report: dict[str, Any]) -> io.BytesIO:
    figure = importlib.import_module("matplotlib.figure").Figure((9, 2.9), layout="constrained")
    dies, finishes = figure.subplots(1, 2, sharey=True)
    length, label_height = len(live), LIMIT * 1.27

    failure = next(at for at, size in enumerate(live) if size > LIMIT)
    draw_job(dies, "Without tightfit: the job dies", live[:failure], length)
    dies.vlines(failure, live[failure - 1], live[failure], color=RED)
    dies.plot(failure, live[failure], "X", color=RED, markersize=11)
    dies.text(failure, label_height, "out of memory", color=RED, ha="center")
    dies.text(length, LIMIT - 0.4, f"the GPU's {LIMIT} GiB", color=GREY, ha="right", va="top")
    dies.set_ylabel("GiB in use")

    draw_job(finishes, "With tightfit's overflow: it finishes", live, length)
    on_host = f"up to {report['peak_host_bytes'] / GIB:.1f} GiB goes to host memory"
    finishes.text(length / 2, label_height, on_host, color="#a86400", ha="center")

    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=150)
    return png


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", default="tightfit", help="the path of the tightfit command")
    live, report = live_memory(), replay(parser.parse_args().command)
    if max(live) != report["peak_requested_bytes"] / GIB:
        sys.exit("the curve's peak is not the one that the replay reports")
    # A palette makes the file much smaller. Pillow comes with matplotlib.
    image = importlib.import_module("PIL.Image")
    picture = image.open(draw(live, report)).convert("RGB")
    picture.quantize(64, image.Quantize.FASTOCTREE).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
