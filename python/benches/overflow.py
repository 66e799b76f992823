"""What overflow costs a job that does not fit, and how fast a tag sleeps and wakes.

    python overflow.py [PART...] [--jobs JOB...]      The parts are training, server and sleep.

Needs a GPU with 80 GB to itself, 32 GiB of host memory, torchvision and transformers. A limit makes
the GPU small. Each allocator has a process of its own, and they run one after another.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from workloads import table

JOBS = ["gpt2", "llama", "resnet50", "bert"]
SHORT = [0.02, 0.10]
OVERFLOW = "overflow=16GiB"
GIB = 1 << 30
# Of a run, these last steps count as settled.
SETTLED = 5

Answer = dict[str, Any]


def run(requests: list[Answer], tightfit: str | None, pytorch: str = "") -> list[Answer]:
    """Serves the requests in a new process: under tightfit with these settings, or else PyTorch."""
    variables = {k: v for k, v in os.environ.items() if k != "PYTORCH_ALLOC_CONF"}
    variables |= {"TIGHTFIT": tightfit or "", "PYTORCH_CUDA_ALLOC_CONF": pytorch}
    variables["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    runner = [] if tightfit is None else ["-m", "tightfit"]
    command = [sys.executable, *runner, str(Path(__file__).with_name("overflow_worker.py"))]
    text = json.dumps(requests)
    done = subprocess.run(
        command, env=variables, input=text, stdout=subprocess.PIPE, text=True, check=True
    )
    answers: list[Answer] = json.loads(done.stdout.splitlines()[-1])
    return answers


def settled(answer: Answer) -> float:
    return float(median(answer["steps_ms"][-SETTLED:]))


def slowdown(answer: Answer, base: Answer) -> str:
    return f"{settled(answer) / settled(base):.2f}" if answer else "out of memory"


def training(jobs: list[str]) -> None:
    roomy = [{"part": "train", "job": job, "steps": 10} for job in jobs]
    exact = [{**request, "exact": True} for request in roomy]
    answers = run(roomy + exact, "")
    base, digests = dict(zip(jobs, answers, strict=False)), answers[len(jobs) :]
    cases = [(job, short) for job in jobs for short in SHORT]

    def limit(job: str, short: float) -> int:
        return int(base[job]["requested"] * (1 - short))

    tight = [
        {"part": "train", "job": job, "steps": 10, "limit": limit(job, short)}
        for job, short in cases
    ]
    exact = [{**request, "limit": limit(str(request["job"]), SHORT[-1])} for request in exact]
    answers = run(roomy + exact + [{**request, "steps": 64} for request in tight], OVERFLOW)
    spare, overflowed = answers[: len(jobs)], answers[len(jobs) : 2 * len(jobs)]
    ours = answers[2 * len(jobs) :]
    remedies = [{**r, "remedy": remedy} for remedy in ("save_on_cpu", "checkpoint") for r in tight]
    default, theirs = run(tight, None), run(tight + remedies, None, "expandable_segments:True")

    rows = {}
    for at, (job, short) in enumerate(cases):
        own, peak = ours[at], base[job]["requested"]
        first = median(own["steps_ms"][1:4]) / settled(base[job])
        others = [default[at], *theirs[at :: len(cases)]]
        rows[f"{job}, {short:.0%} short"] = [
            slowdown(own, base[job]),
            f"{first:.2f}",
            f"{own['settled_host'] / peak:.1%}",
            *(slowdown(answer, base[job]) for answer in others),
        ]
    for at, short in enumerate(SHORT):
        pairs = zip(ours[at :: len(SHORT)], jobs, strict=True)
        mean = geometric_mean(settled(own) / settled(base[job]) for own, job in pairs)
        rows[f"geometric mean, {short:.0%} short"] = [f"{mean:.2f}", *[""] * 6]
    columns = ["overflow", "its first steps", "host pages, of the peak", "PyTorch"]
    table("Step time", [*columns, "expandable", "save_on_cpu", "checkpointing"], rows)

    rows = {}
    for job, free, plain, small in zip(jobs, spare, digests, overflowed, strict=True):
        memory = f"{free['reserved'] / base[job]['reserved']:.3f}"
        results = "equal" if plain["digest"] == small["digest"] else "DIFFERENT"
        rows[job] = [f"{settled(base[job]):.0f}", slowdown(free, base[job]), memory, results]
    columns = ["step, ms", "time with overflow on", "memory with it", "results when 10% short"]
    table("With enough memory", columns, rows)
    if any(row[-1] != "equal" for row in rows.values()):
        sys.exit("results differ")


def server() -> None:
    (roomy,) = run([{"part": "serve"}], "")
    (tight,) = run([{"part": "serve", "limit": int(roomy["requested"] * 0.9)}], OVERFLOW)
    rows = {
        name: [
            str(len(answer["steps_ms"])),
            f"{median(answer['steps_ms']):.2f}",
            f"{max(answer['steps_ms']):.0f}",
            f"{answer['peak_host'] / GIB:.2f}",
        ]
        for name, answer in {"enough memory": roomy, "10% short, with overflow": tight}.items()
    }
    table("Server", ["answered", "median, ms", "longest, ms", "host pages, GiB"], rows)


def sleep() -> None:
    (figures,) = run([{"part": "sleep"}], "")
    table("16 GiB", ["measured"], {name: [f"{value:.1f}"] for name, value in figures.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["training", "server", "sleep"])
    parser.add_argument("--jobs", nargs="+", default=JOBS, choices=JOBS)
    options = parser.parse_args()
    parts = {"training": lambda: training(options.jobs), "server": server, "sleep": sleep}
    for part in options.parts:
        parts[part]()


if __name__ == "__main__":
    main()
