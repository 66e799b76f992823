"""Times `torch.cat` on 32 growing tensors, which is how plain PyTorch code keeps a KV cache.

Prints a Markdown table. Needs a GPU. Each allocator has a process of its own, and they take turns.
"""

import argparse
import json
import os
import select
import sys
import time
from statistics import median

from workers import ALLOCATORS, EXPANDABLE, OURS, Allocator, table

ALL = ALLOCATORS | {"cudaMallocAsync": Allocator("cudaMallocAsync", "backend:cudaMallocAsync")}
TENSORS, FIRST_TOKENS, TOKEN_BYTES = 32, 1000, 64 << 10
# tightfit compiles a library when it first starts on a machine.
START_SECONDS = 180

Figures = dict[str, float]


def serve() -> None:
    """Reads a number of steps from each line, runs them from an empty pool, and answers."""
    import torch

    # Libraries print too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def rows(tokens: int) -> torch.Tensor:
        return torch.randn(tokens, TOKEN_BYTES // 2, dtype=torch.bfloat16, device="cuda")

    def run(steps: int) -> Figures:
        torch.cuda.reset_peak_memory_stats()
        token, cache = rows(1), [rows(FIRST_TOKENS) for _ in range(TENSORS)]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            for index in range(TENSORS):
                cache[index] = torch.cat([cache[index], token])
        torch.cuda.synchronize()
        ms = 1e3 * (time.perf_counter() - start)
        # The last tensor and the token are live beside their concatenation.
        requested = (TENSORS + 1) * (FIRST_TOKENS + steps) * TOKEN_BYTES
        return {"ms": ms, "ratio": torch.cuda.max_memory_reserved() / requested}

    def answer(value: object) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        print(json.dumps(value), file=answers, flush=True)

    # This loads the kernels.
    torch.cuda.init()
    run(1)
    answer(torch.cuda.get_allocator_backend())
    for line in sys.stdin:
        answer(run(int(line)))


class Worker:
    def __init__(self, name: str) -> None:
        self._process = ALL[name].start("growing.py", "--serve")
        self.runs: list[Figures] = []
        self.failure = ""

    def read(self, seconds: float) -> str:
        """The next answer. Without one in time, the worker has failed and is stopped."""
        output = self._process.stdout
        assert output is not None
        is_in_time = bool(select.select([output], [], [], seconds)[0])
        line = output.readline() if is_in_time else ""
        if not line:
            self.failure = "crashed" if is_in_time else "out of time"
            self.stop()
        return line

    def run(self, steps: int, patience: float) -> None:
        if not self.failure:
            print(steps, file=self._process.stdin, flush=True)
            if line := self.read(patience):
                self.runs.append(json.loads(line))

    def figure(self, key: str) -> float | None:
        return None if self.failure else median(run[key] for run in self.runs)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


def verdict(workers: dict[str, Worker], key: str, tolerance: float) -> str:
    ours = workers[OURS].figure(key)
    bound = workers[EXPANDABLE].figure(key) if EXPANDABLE in workers else None
    if ours is not None and bound is None:
        return "-"
    return "holds" if ours and bound and ours <= bound * tolerance else "FAILS"


def show(workers: dict[str, Worker], steps: int) -> None:
    rows = {}
    # The kernels take most of the time, so equal allocators differ by noise alone.
    for title, key, digits, tolerance in [
        ("peak reserved / requested", "ratio", 3, 1.0),
        ("ms (2% counts as equal)", "ms", 0, 1.02),
    ]:
        cells = [one.failure or f"{one.figure(key):.{digits}f}" for one in workers.values()]
        rows[title] = [*cells, verdict(workers, key, tolerance)]
    table(f"`torch.cat` for {steps} steps", [*workers, "<= expandable's"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--repeats", type=int, default=3, help="for tightfit and expandable")
    parser.add_argument("--patience", type=float, default=5, help="the seconds that a run may take")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    workers = {name: Worker(name) for name in ([OURS] if options.alone else ALL)}
    try:
        for name, worker in workers.items():
            line = worker.read(START_SECONDS)
            if line and json.loads(line) != ALL[name].backend:
                sys.exit(f"{name} started with the allocator {line}")
        for turn in range(options.repeats):
            names = [name for name in workers if turn == 0 or name in (OURS, EXPANDABLE)]
            for name in reversed(names) if turn % 2 else names:
                workers[name].run(options.steps, options.patience)
    finally:
        for worker in workers.values():
            worker.stop()
    show(workers, options.steps)
    if any(worker.failure == "crashed" for worker in workers.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
