"""Times the bundled traces through `c10::Allocator`, as tensors reach it, and `torch.empty`.

Prints Markdown tables. Needs a GPU and g++. Each allocator has a process of its own in each round.
"""

import argparse
import csv
import ctypes
import gzip
import json
import subprocess
import tempfile
import timeit
from array import array
from itertools import count
from pathlib import Path
from statistics import geometric_mean, median

from workers import ALLOCATORS, OURS, table

TRACES = sorted((Path(__file__).parents[2] / "traces").glob("*.csv.gz"))
WARM_PASSES, CALLS = 7, 100_000
# Of the faster peer's time.
TARGET = 0.25

Figures = dict[str, dict[str, float]]


def operations(trace: Path) -> tuple["array[int]", int]:
    """Each one's size, slot and stream, with frees for what is left at the end. And the peak."""
    flat, spare, fresh = array("q"), [], count()
    live: dict[str, tuple[int, int]] = {}
    streams: dict[str, int] = {}
    requested = peak = 0
    with gzip.open(trace, "rt") as text:
        for row in csv.DictReader(text):
            if row["Action"] == "free" and row["Pointer"] in live:
                size, slot = live.pop(row["Pointer"])
                flat.extend([0, slot, 0])
                spare.append(slot)
                requested -= size
            elif row["Action"] == "allocate" and (size := int(row["Size"])):
                live[row["Pointer"]] = size, (slot := spare.pop() if spare else next(fresh))
                flat.extend([size, slot, streams.setdefault(row["Stream"], len(streams))])
                requested += size
                peak = max(peak, requested)
    for _, slot in live.values():
        flat.extend([0, slot, 0])
    return flat, peak


def build(into: Path) -> None:
    import torch

    from tightfit import _build, _versions

    folder, cuda = Path(torch.__file__).parent, str(torch.version.cuda)
    flags = _versions.flags(_versions.release(torch.__version__), torch.compiled_with_cxx11_abi())
    flags += [f"-I{path}" for path in [folder / "include", *_build._cuda_headers(cuda)]]
    source, libraries = Path(__file__).with_suffix(".cpp"), _versions.LIBRARIES
    subprocess.run(["g++", *flags, source, f"-L{folder}/lib", *libraries, "-o", into], check=True)


def measure(library: Path) -> Figures:
    import torch

    torch.cuda.init()
    replay = ctypes.CDLL(str(library)).replay
    replay.argtypes, replay.restype = [ctypes.c_size_t, ctypes.c_size_t], ctypes.c_double
    figures: Figures = {"ns": {}, "memory": {}, "python": {}}
    for trace in TRACES:
        flat, peak = operations(trace)
        name, length = trace.name.removesuffix(".csv.gz"), len(flat) // 3
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        seconds = [replay(flat.buffer_info()[0], length) for _ in range(1 + WARM_PASSES)]
        figures["ns"][name] = 1e9 * median(seconds[1:]) / length
        figures["memory"][name] = torch.cuda.max_memory_reserved() / peak
    # An empty tensor goes the same way, but for the allocator's own work.
    for name, size in [("4 KiB", 1024), ("no bytes", 0)]:
        scope = {"empty": torch.empty, "gpu": torch.device("cuda", 0)}
        timer = timeit.Timer(f"empty({size}, device=gpu)", globals=scope)
        figures["python"][name] = 1e9 * median(timer.repeat(WARM_PASSES, CALLS)) / CALLS
    return figures


def run(name: str, library: Path) -> Figures:
    output, _ = ALLOCATORS[name].start("through_c10.py", "--measure", str(library)).communicate()
    figures: Figures = json.loads(output.splitlines()[-1])
    return figures


def show(title: str, rounds: list[dict[str, Figures]], key: str, digits: int) -> list[float]:
    """Prints each row's median, and returns each allocator's geometric mean."""
    rows = {
        row: [median(one[name][key][row] for one in rounds) for name in ALLOCATORS]
        for row in rounds[0][OURS][key]
    }
    means = [geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    rows |= {} if key == "python" else {"geometric mean": means}
    cells = {row: [f"{value:.{digits}f}" for value in values] for row, values in rows.items()}
    table(title, ALLOCATORS, cells)
    return means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(json.dumps(measure(options.measure)))
    with tempfile.TemporaryDirectory() as scratch:
        build(library := Path(scratch, "replay.so"))
        rounds = [{name: run(name, library) for name in ALLOCATORS} for _ in range(options.repeats)]
    ours, *peers = show("ns per operation", rounds, "ns", 1)
    share = ours / min(peers)
    cells = [f"{share:.2f}", "holds" if share <= TARGET else "FAILS"]
    table("Share of the faster peer's time", [OURS, f"<= {TARGET}"], {"geometric mean": cells})
    show("Peak reserved / peak requested", rounds, "memory", 3)
    show("ns for `torch.empty` and its free", rounds, "python", 0)


if __name__ == "__main__":
    main()
