"""Times `torch.cat` on 32 growing tensors, which is how plain PyTorch code keeps a KV cache.

Prints a Markdown table. Needs a GPU. Each allocator has a process of its own, and they take turns.
"""

import argparse
from statistics import median

from workers import ALLOCATORS, EXPANDABLE, OURS, Allocator, Answer, Workers, table

ALL = ALLOCATORS | {"cudaMallocAsync": Allocator("cudaMallocAsync", "backend:cudaMallocAsync")}


def show(runs: dict[str, list[Answer]], steps: int) -> None:
    rows = {}
    # The kernels take most of the time, so equal allocators differ by noise alone.
    for title, key, digits, tolerance in [
        ("peak reserved / requested", "ratio", 3, 1.0),
        ("ms (2% counts as equal)", "ms", 0, 1.02),
    ]:
        figures = {name: median(run[key] for run in answers) for name, answers in runs.items()}
        verdict = "holds" if figures[OURS] <= figures[EXPANDABLE] * tolerance else "FAILS"
        rows[title] = [*(f"{figure:.{digits}f}" for figure in figures.values()), verdict]
    table(f"`torch.cat` for {steps} steps", [*runs, "<= expandable's"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--repeats", type=int, default=3, help="the timed runs behind a median")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    workers = Workers("growing_worker.py", ALL)
    # This loads the kernels.
    workers.ask(ALL, steps=1)
    runs: dict[str, list[Answer]] = {name: [] for name in ALL}
    for turn in range(options.repeats):
        for name in reversed(ALL) if turn % 2 else ALL:
            runs[name].append(workers.ask_one(name, steps=options.steps))
    show(runs, options.steps)
    workers.close()


if __name__ == "__main__":
    main()
