"""Runs real jobs under tightfit and PyTorch's two allocators, and prints Markdown tables.

Needs a GPU with 80 GB, torchvision, transformers, peft and torch-geometric. Each allocator has a
process of its own. Timed runs have the GPU to themselves, and take turns in a rotating order.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, mean, median
from typing import Any, TypeVar

OURS, DEFAULT, EXPANDABLE = "tightfit", "PyTorch", "PyTorch expandable"
SETTINGS = {OURS: "", DEFAULT: "", EXPANDABLE: "expandable_segments:True"}
# The keys of `jobs.JOBS`. Importing that would load PyTorch and the models' libraries here too.
JOBS = [
    "convnext-prefetch",
    "gnn-sampled",
    "gpt2-varlen",
    "llama-generate",
    "llama-lora-recompute",
    "resnet50-fixed",
    "table-queries",
]
# One rule for all jobs, as a multiple of peak requested memory.
LIMIT = 1.10

Answer = dict[str, Any]
T = TypeVar("T")


class JobError(Exception):
    pass


class Workers:
    def __init__(self, names: list[str]) -> None:
        self._processes = {name: self._start(name) for name in names}
        self.failures: list[str] = []

    @staticmethod
    def _start(name: str) -> subprocess.Popen[str]:
        variables = {k: v for k, v in os.environ.items() if k != "PYTORCH_ALLOC_CONF"}
        variables |= {"TIGHTFIT": "", "PYTORCH_CUDA_ALLOC_CONF": SETTINGS[name]}
        variables["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        runner = ["-m", "tightfit"] if name == OURS else []
        command = [sys.executable, *runner, str(Path(__file__).with_name("worker.py"))]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, text=True)

    def ask(self, names: Iterable[str], **request: object) -> dict[str, Answer]:
        """Has these allocators run a job at the same time. Only a limit excuses running out."""
        answers: dict[str, Answer] = {name: {} for name in names}
        for name in answers:
            print(json.dumps(request), file=self._processes[name].stdin, flush=True)
        for name in answers:
            line = next(iter(self._processes[name].stdout or []), "")
            if not line:
                self._processes[name] = self._start(name)
            answers[name] = json.loads(line) if line else {"error": "the process ended"}
            print(name, request, answers[name], file=sys.stderr, flush=True)
        for name, answer in answers.items():
            if "error" in answer and not ("limit" in request and answer.get("is_out_of_memory")):
                raise JobError(f"{name} failed at {request}: {answer['error']}")
            if (answer["allocator"] == "tightfit") != (name == OURS):
                raise JobError(f"{name} ran with the allocator {answer['allocator']}")
        return answers

    def each(self, jobs: list[str], measure: Callable[[str], T]) -> dict[str, T]:
        """A job that fails is left out, and the others go on."""
        results = {}
        for job in jobs:
            try:
                results[job] = measure(job)
            except JobError as error:
                self.failures.append(str(error))
        return results

    def close(self) -> None:
        for name, process in self._processes.items():
            process.communicate()
            if process.returncode != 0:
                self.failures.append(f"{name} exited with status {process.returncode}")


def table(title: str, columns: Iterable[str], rows: dict[str, list[str]]) -> None:
    header = [title, *columns]
    lines = [header, ["---"] * len(header), *([name, *cells] for name, cells in rows.items())]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)


def compare_results(workers: Workers, jobs: list[str]) -> None:
    def verdict(job: str) -> list[str]:
        answers = workers.ask([OURS, DEFAULT], job=job, exact=True)
        if answers[OURS]["digest"] == answers[DEFAULT]["digest"]:
            return ["equal"]
        workers.failures.append(f"the results of {job} differ")
        return ["DIFFERENT"]

    table("Deterministic results", ["tightfit and PyTorch"], workers.each(jobs, verdict))


@dataclass
class Costs:
    runs: dict[str, list[Answer]]
    limit: int
    limited: dict[str, Answer]

    def ratio(self, name: str) -> float:
        return float(max(run["reserved"] / run["requested"] for run in self.runs[name]))

    def times(self, name: str, skipped: float) -> list[float]:
        """Each run's mean step, leaving out this share of the steps at its start."""
        runs = [run["steps_ms"] for run in self.runs[name]]
        return [mean(steps[int(skipped * len(steps)) :]) for steps in runs]

    def relative_time(self, name: str, skipped: float) -> float:
        return median(self.times(name, skipped)) / median(self.times(DEFAULT, skipped))


def measure(workers: Workers, job: str, repeats: int) -> Costs:
    names = list(SETTINGS)
    # This run loads the kernels and fills cuDNN's caches.
    limit = int(LIMIT * workers.ask(names, job=job)[DEFAULT]["requested"])
    runs: dict[str, list[Answer]] = {name: [] for name in names}
    for turn in range(repeats):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            runs[name].append(workers.ask([name], job=job)[name])
    # Last, since cuDNN remembers the slower plans that a shortage makes it choose.
    return Costs(runs, limit, workers.ask(names, job=job, limit=limit))


def compare_costs(workers: Workers, jobs: list[str], repeats: int) -> None:
    costs = workers.each(jobs, lambda job: measure(workers, job, repeats))
    if not costs:
        return

    def cells(cell: Callable[[Costs, str], str]) -> dict[str, list[str]]:
        return {job: [cell(cost, name) for name in SETTINGS] for job, cost in costs.items()}

    def means(figure: Callable[[Costs, str], float]) -> list[str]:
        columns = [[figure(cost, name) for cost in costs.values()] for name in SETTINGS]
        return [f"{geometric_mean(column):.3f}" for column in columns]

    def spread(values: list[float]) -> str:
        return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"

    memory = cells(lambda cost, name: f"{cost.ratio(name):.3f}")
    memory["Geometric mean"] = means(Costs.ratio)
    table("Peak reserved / peak requested", SETTINGS, memory)

    def show_times(part: str, skipped: float) -> None:
        speed = cells(lambda cost, name: spread(cost.times(name, skipped)))
        relative = means(lambda cost, name: cost.relative_time(name, skipped))
        speed["Geometric mean, over PyTorch's"] = relative
        table(f"ms a step, {part}: median (range)", SETTINGS, speed)

    show_times("from an empty pool", 0)
    show_times("in the second half", 0.5)
    ends = cells(
        lambda cost, name: "out of memory" if "error" in cost.limited[name] else "finishes"
    )
    rows = {job: [f"{costs[job].limit / 2**30:.2f} GiB", *row] for job, row in ends.items()}
    table(f"At {LIMIT:.2f} times peak requested", ["Limit", *SETTINGS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["results", "costs"], help="what to compare")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--repeats", type=int, default=3, help="the timed runs behind a median")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.part == "results":
        compare_results(workers := Workers([OURS, DEFAULT]), options.jobs)
    else:
        compare_costs(workers := Workers(list(SETTINGS)), options.jobs, options.repeats)
    workers.close()
    if workers.failures:
        raise SystemExit("\n".join(workers.failures))


if __name__ == "__main__":
    main()
