"""How long a pageable batch takes to reach the GPU, through `prefetch` and through PyTorch alone.

All ways run in one process under PyTorch's own allocator, in turns. The time runs from the first
request until the GPU has the last batch, so starting `prefetch` counts.
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from statistics import median
from typing import Any

import numpy
import torch
from workers import table

import tightfit

SIZES = {
    "4 KiB": (4 << 10, 4000),
    "1 MiB": (1 << 20, 800),
    "2 MiB": (2 << 20, 400),
    "4 MiB": (4 << 20, 200),
    "8 MiB": (8 << 20, 100),
    "12 MiB": (12 << 20, 100),
    "64 MiB": (64 << 20, 40),
}
SOURCES = 8
ROUNDS = 7

WAYS: dict[str, Callable[[Iterator[Any]], Iterable[Any]]] = {
    "prefetch": lambda batches: tightfit.prefetch(batches, to="torch"),
    "pin + non_blocking": lambda batches: (
        torch.from_numpy(batch).pin_memory().cuda(non_blocking=True) for batch in batches
    ),
    "plain copy": lambda batches: (torch.from_numpy(batch).cuda() for batch in batches),
}


def seconds_a_batch(way: str, sources: list[Any], count: int) -> float:
    start = time.perf_counter()
    for tensor in WAYS[way](sources[index % SOURCES] for index in range(count)):
        last = tensor
    torch.cuda.synchronize()
    seconds = (time.perf_counter() - start) / count
    if not torch.equal(last, torch.from_numpy(sources[(count - 1) % SOURCES]).cuda()):
        raise SystemExit(f"{way} delivered other bytes than it was given")
    return seconds


def main() -> None:
    rows, random = {}, numpy.random.default_rng(0)
    for name, (size, count) in SIZES.items():
        sources = [random.integers(256, size=size, dtype=numpy.uint8) for _ in range(SOURCES)]
        rounds = [[seconds_a_batch(way, sources, count) for way in WAYS] for _ in range(1 + ROUNDS)]
        times = [median(column) for column in zip(*rounds[1:], strict=True)]
        cells = [f"{one * 1e6:.1f} / {size / one / 1e9:.1f}" for one in times]
        rows[name] = [*cells, f"{times[1] / times[0]:.2f}"]
        print(name, rows[name], file=sys.stderr, flush=True)
    table("A batch, µs / GB/s", [*WAYS, "times as fast as pinning"], rows)


if __name__ == "__main__":
    main()
