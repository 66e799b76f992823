"""What overflow costs a job that does not fit, and how fast a tag sleeps and wakes.

    python overflow.py [PART...] [--jobs JOB...]      The parts are training, server and sleep.

Needs a GPU with 80 GB to itself, 32 GiB of host memory, torchvision and transformers. A limit makes
the GPU small. Each allocator has a process of its own, and they take turns.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean, median

from workers import ALLOCATORS, DEFAULT, EXPANDABLE, OURS, Allocator, Answer, Workers, table

JOBS = ["gpt2", "llama", "resnet50", "bert"]
SHORT = [0.02, 0.10]
REMEDIES = ["save_on_cpu", "checkpoint"]
OVERFLOW = "tightfit with overflow"
GIB = 1 << 30
# Of a run, these last steps count as settled.
SETTLED = 5
# Enough for the pool to choose the blocks that go to the host.
LEARNING = 55


def settled(answer: Answer) -> float:
    return float(median(answer["steps_ms"][-SETTLED:]))


@dataclass
class Training:
    roomy: Answer
    # With overflow on, and enough memory.
    spare: Answer
    # By the shortfall, and then by the allocator.
    tight: dict[float, dict[str, Answer]]
    remedies: list[Answer]
    is_equal: bool

    def slowdown(self, answer: Answer) -> str:
        return "out of memory" if "error" in answer else f"{self.ratio(answer):.2f}"

    def ratio(self, answer: Answer) -> float:
        return settled(answer) / settled(self.roomy)


def train(workers: Workers, job: str) -> Training:
    run = partial(workers.ask_one, part="train", job=job, steps=SETTLED + 2)
    exact, roomy, spare = run(DEFAULT, exact=True), run(OURS), run(OVERFLOW)
    tight = {}
    for short in SHORT:
        limit = int(roomy["requested"] * (1 - short))
        tight[short] = {name: run(name, limit=limit) for name in (DEFAULT, EXPANDABLE)}
        tight[short][OVERFLOW] = run(OVERFLOW, limit=limit, steps=LEARNING + SETTLED)
    remedies = [run(EXPANDABLE, limit=limit, remedy=remedy) for remedy in REMEDIES]
    small = run(OVERFLOW, limit=limit, exact=True)
    return Training(roomy, spare, tight, remedies, small.get("digest") == exact["digest"])


def training(workers: Workers, jobs: list[str]) -> None:
    trained = workers.each(jobs, partial(train, workers))
    rows = {}
    for short in SHORT:
        ratios = []
        for job, runs in trained.items():
            answers = runs.tight[short]
            if "error" in (ours := answers[OVERFLOW]):
                workers.failures.append(f"{job} ran out of memory with overflow")
                continue
            ratios.append(runs.ratio(ours))
            rows[f"{job}, {short:.0%} short"] = [
                runs.slowdown(ours),
                f"{median(ours['steps_ms'][1:4]) / settled(runs.roomy):.2f}",
                f"{ours['settled_host'] / runs.roomy['requested']:.1%}",
                *(runs.slowdown(answers[name]) for name in (DEFAULT, EXPANDABLE)),
            ]
        if ratios:
            rows[f"geometric mean, {short:.0%} short"] = [
                f"{geometric_mean(ratios):.2f}",
                *[""] * 4,
            ]
    columns = ["overflow", "its first steps", "host pages, of the peak", DEFAULT, EXPANDABLE]
    table("Step time", columns, rows)

    rows = {job: [runs.slowdown(one) for one in runs.remedies] for job, runs in trained.items()}
    table(f"PyTorch's remedies, {SHORT[-1]:.0%} short", REMEDIES, rows)

    rows = {
        job: [
            f"{settled(runs.roomy):.0f}",
            runs.slowdown(runs.spare),
            f"{runs.spare['reserved'] / runs.roomy['reserved']:.3f}",
            "equal" if runs.is_equal else "DIFFERENT",
        ]
        for job, runs in trained.items()
    }
    columns = ["step, ms", "time with overflow on", "memory with it", "results when 10% short"]
    table("With enough memory", columns, rows)
    workers.failures += [f"{job}: results differ" for job in trained if not trained[job].is_equal]


def server(workers: Workers) -> None:
    roomy = workers.ask_one(OURS, part="serve")
    tight = workers.ask_one(OVERFLOW, part="serve", limit=int(roomy["requested"] * 0.9))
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


def sleep(workers: Workers) -> None:
    figures = workers.ask_one(OURS, part="sleep")["figures"]
    table("16 GiB", ["measured"], {name: [f"{value:.1f}"] for name, value in figures.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["training", "server", "sleep"])
    parser.add_argument("--jobs", nargs="+", default=JOBS, choices=JOBS)
    options = parser.parse_args()
    allocators = ALLOCATORS | {OVERFLOW: Allocator("tightfit", "overflow=16GiB")}
    workers = Workers("overflow_worker.py", allocators)
    parts: dict[str, Callable[[Workers], None]]
    parts = {"training": partial(training, jobs=options.jobs), "server": server, "sleep": sleep}
    for part in options.parts:
        parts[part](workers)
    workers.close()


if __name__ == "__main__":
    main()
