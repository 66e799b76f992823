"""Check the profile, the guards' sites and the sanitizer's view of `tightfit run` on a real GPU.

It prints a Markdown table, goes on after a row that fails, and ends within a minute. It needs the
GPU to itself, nvcc, compute-sanitizer, PyTorch and CuPy.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from catalog import PLANTED, compile_all
from child import MIB, Child, tool, used_on_gpu

JOBS = PLANTED.with_name("jobs.py")
PAGE = 2 * MIB
# The batch and the length. The second step is all launches, so every microsecond shows in it.
SHAPES = {"8 × 1024 tokens": "8 1024", "64 tokens": "1 64"}
ALLOCATORS = ["backend:native", "backend:cudaMallocAsync"]

# What is measured, what it is compared with, and whether that is as it must be.
Result = tuple[str, str, bool]


def marked(source: Path, mark: str) -> str:
    lines = enumerate(source.read_text().splitlines(), 1)
    return next(f"{source.name}:{at}" for at, line in lines if line.endswith(f"@{mark}"))


class Bench:
    def __init__(self, command: str, folder: Path, planted: Path | None, seconds: float) -> None:
        self.command, self.folder, self.program = command, folder, planted or folder / "planted"
        # The rows that run together end early, so that one that hangs leaves time for the rest.
        self.early, self.until = 0.6 * seconds, seconds
        self.threads = ThreadPoolExecutor(32)
        self.builds = compile_all([] if planted else ["planted"], folder, self.threads, self.early)
        self.trainers: dict[str, list[Child]] = {}
        self.notes: list[str] = []

    def planted(self, mode: str, *launcher: str, is_late: bool = False) -> Child:
        for build in self.builds.values():
            build.result()
        return Child(*launcher, self.program, mode, until=self.until if is_late else self.early)

    def run(self, report: str = "") -> list[str]:
        options = ["--report", str(self.folder / f"{report}.html")] if report else []
        return [self.command, "run", *options, "--"]

    def explain(self, report: str) -> Any:  # noqa: ANN401
        recording = max((self.folder / f"{report}.tightfit").glob("*.tsv"), key=os.path.getsize)
        output = Child(self.command, "explain", "--json", recording, until=self.until).finish()
        return json.JSONDecoder().raw_decode(output)[0]

    def row(self, title: str, measure: Callable[[], Result]) -> str:
        try:
            found, beside, is_right = measure()
        except Exception as error:
            self.notes.append(f"{title}: {type(error).__name__}: {error}")
            found, beside, is_right = "an error, given below", "", False
        return f"| {title} | {found} | {beside} | {'ok' if is_right else 'FAILED'} |"

    def site(self, report: str, groups: list[dict[str, Any]], line: str) -> Result:
        sites = [group["site"] or "" for group in groups]
        site = next((site for site in sites if site.startswith(f"{line} ")), None)
        is_drawn = line in (self.folder / f"{report}.html").read_text()
        return site or "; ".join(sites[:5]), line, site is not None and is_drawn

    def leak(self, mark: str) -> Result:
        self.planted("leak", *self.run(mark)).finish()
        return self.site(mark, self.explain(mark)["process"]["never_freed"], marked(PLANTED, mark))

    def python_line(self, job: str) -> Result:
        Child(*self.run(job), sys.executable, JOBS, job, until=self.early).finish()
        return self.site(job, self.explain(job)["live_at_peak"], marked(JOBS, job))

    def guard(self) -> Result:
        output = self.planted("overrun", self.command, "run", "--guard", "--").finish(False)
        found, line = re.search("write past the end.*", output), marked(PLANTED, "overrun")
        if not found:
            raise RuntimeError(output[-2500:])
        report = found[0].replace(f"{PLANTED.parent}/", "")
        return report, line, f"{line} overrun" in report

    def sanitized(self, mode: str, *launcher: str) -> tuple[int, str]:
        output = self.planted(mode, *launcher).finish(False)
        summary = re.search(r"ERROR SUMMARY: (\d+)", output)
        if not summary or "tightfit: " in output:
            self.notes.append(f"{' '.join(launcher)} {mode}: {output[-2500:]}")
        return int(summary[1]) if summary else -1, output

    def sanitizer(self, mode: str, is_outermost: bool = True) -> Result:
        alone = [tool("compute-sanitizer"), "--target-processes", "all"]
        control = self.threads.submit(self.sanitized, mode, *alone)
        errors, output = self.sanitized(
            mode, *(alone + self.run() if is_outermost else self.run() + alone)
        )
        expected = control.result()[0]
        if mode == "clean":
            is_right = errors == 0 and "right results" in output
        else:
            is_right = "Invalid __global__ write" in output and marked(PLANTED, "store") in output
        if not is_right:
            self.notes.append(f"compute-sanitizer, {mode}: {output[:2500]}")
        where = re.search("[^ ]* bytes after the nearest allocation.*", output)
        found = f"errors: {errors}" + (f", {where[0]}" if where else "")
        return found, f"errors without tightfit: {expected}", is_right

    def hidden(self) -> Result:
        """Shows that it is NVTX that uncovers the overrun."""
        launcher = [tool("compute-sanitizer"), "--target-processes", "all", "--nvtx", "no"]
        errors = self.sanitized("overrun", *launcher, *self.run())[0]
        return f"errors: {errors}", "0, as the pool hides it", errors == 0

    def warm_up(self, allocator: str, launcher: list[str]) -> Child:
        setting = {"PYTORCH_CUDA_ALLOC_CONF": allocator}
        child = Child(*launcher, sys.executable, JOBS, "train", until=self.until, variables=setting)
        for shape in SHAPES.values():
            child.ask(f"{shape} 3")
        return child

    def start_training(self, allocator: str) -> Result:
        report = self.run(allocator.removeprefix("backend:"))
        pair = self.threads.map(partial(self.warm_up, allocator), [self.run(), report])
        self.trainers[allocator] = list(pair)
        return "", "", True

    def step(self, allocator: str, shape: str) -> Result:
        """The two take turns, so that a drift of the machine's falls on both."""
        times: list[list[float]] = [[], []]
        end = time.monotonic() + 2
        while time.monotonic() < end:
            for child, own in zip(self.trainers[allocator], times, strict=True):
                own += map(float, child.ask(f"{shape} 4").split()[1:])
        plain, recorded = (statistics.median(own) * 1e3 for own in times)
        found = f"{recorded:.2f} ms, {recorded / plain - 1:+.1%}"
        return found, f"{plain:.2f} ms without --report", recorded <= 1.05 * plain

    def trained(self, allocator: str) -> Result:
        self.notes.append([child.finish() for child in self.trainers[allocator]][1])
        report = allocator.removeprefix("backend:")
        return self.site(report, self.explain(report)["live_at_peak"], marked(JOBS, "forward"))

    def pairs(self) -> Result:
        launchers = [self.run(), self.run("pairs")]
        plain, recorded = (self.planted("pairs", *at, is_late=True).finish() for at in launchers)
        return f"{recorded.split()[0]} ns", f"{plain.split()[0]} ns without --report", True

    def observe(self, *launcher: str) -> tuple[int, int]:
        """What is in use before the program allocates, and at its peak."""
        used_on_gpu()
        child = self.planted("peak", *launcher, is_late=True)
        child.ask()
        before = used_on_gpu()
        child.ask("")
        peak = used_on_gpu()
        child.finish()
        return before, peak

    def peak(self) -> Result:
        (base, top), (before, peak) = self.observe(), self.observe(*self.run("peak"))
        report = self.explain("peak")
        pairs = {
            "requested": (report["peak_requested_bytes"], top - base),
            "reserved": (report["original_peak_reserved_bytes"], peak - before),
            "GPU in use": (report["process"]["peak_gpu_used_bytes"], peak),
        }
        found, beside = (
            ", ".join(f"{name} {pair[side] / MIB:.0f} MiB" for name, pair in pairs.items())
            for side in (0, 1)
        )
        is_right = all(abs(ours - drivers) <= PAGE for ours, drivers in pairs.values())
        return found, f"by the driver: {beside}", is_right

    def together(self, rows: dict[str, Callable[[], Result]]) -> list[str]:
        return list(self.threads.map(self.row, rows, rows.values()))

    def table(self) -> list[str]:
        starts = [
            self.threads.submit(self.row, f"Starting {name}", partial(self.start_training, name))
            for name in ALLOCATORS
        ]
        rows = self.together(
            {
                "A leak in C++": partial(self.leak, "leak"),
                "A leaked `device_vector`": partial(self.leak, "vector"),
                "An overrun, with `--guard`": self.guard,
                "PyTorch's line": partial(self.python_line, "tensor"),
                "CuPy's line": partial(self.python_line, "array"),
                "Sanitizer: an overrun": partial(self.sanitizer, "overrun"),
                "Sanitizer, inside `tightfit run`": partial(self.sanitizer, "overrun", False),
                "Sanitizer with `--nvtx no`": self.hidden,
                "Sanitizer: a clean program": partial(self.sanitizer, "clean"),
            }
        )
        rows += [start.result() for start in starts if "FAILED" in start.result()]
        for name in self.trainers:
            for title, shape in SHAPES.items():
                rows.append(self.row(f"A step of {title}, {name}", partial(self.step, name, shape)))
        rows += self.together(
            {f"The step's line, {name}": partial(self.trained, name) for name in self.trainers}
        )
        rows.append(self.row("The peak", self.peak))
        return [*rows, self.row("A stream-ordered pair", self.pairs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", default="tightfit", help="the path of the tightfit command")
    parser.add_argument("--keep", type=Path, help="a folder to copy the pages to")
    parser.add_argument("--planted", type=Path, help="planted.cu, if it is compiled already")
    parser.add_argument("--seconds", type=float, default=58, help="when all is stopped")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.command, Path(folder), arguments.planted, arguments.seconds)
        rows = bench.table()
        print("| The profile | Found | Beside | Verdict |", "|---|---|---|---|", *rows, sep="\n")
        for note in bench.notes:
            print(f"\n```text\n{note.strip()}\n```")
        if arguments.keep:
            arguments.keep.mkdir(parents=True, exist_ok=True)
            for page in Path(folder).glob("*.html"):
                shutil.copy(page, arguments.keep)
    sys.exit(any(row.endswith("FAILED |") for row in rows))


if __name__ == "__main__":
    main()
