"""Measure the time and memory that the command needs for long logs, and print a Markdown table.

With --worst, it runs files at and past the limits under a 3 GB cap on memory, and fails unless each
gets an answer or a refusal within a minute of processor time.

Needs Linux and a release build: `cargo build --release -p tightfit-cli`.
"""

import argparse
import gzip
import itertools
import os
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
Row = tuple[str, int, int]
HEADER = b"Action,Pointer,Size,Stream\n"
CAP = 3_000_000_000


def training() -> Iterator[Row]:
    """A recorded job, over and over."""
    with gzip.open(ROOT / "traces/gpt2-varlen.csv.gz", "rt") as file:
        fields = [line.split(",") for line in itertools.islice(file, 1, None)]
    rows = [(action, int(pointer, 16), int(size)) for _, _, action, pointer, size, _ in fields]
    last = {row[1]: row for row in rows}
    rows += [("free", at, size) for action, at, size in last.values() if action == "allocate"]
    return itertools.cycle(rows)


def leaking() -> Iterator[Row]:
    """No address comes twice, and every fourth block is kept."""
    for index in itertools.count(1):
        size = 256 + index * 7919 % 4000
        yield "allocate", index << 13, size
        if index % 4:
            yield "free", index << 13, size


def hoarding() -> Iterator[Row]:
    """Nothing is ever freed."""
    return (("allocate", index << 13, 256 + index * 7919 % 4000) for index in itertools.count(1))


def churning() -> Iterator[Row]:
    """Eight blocks of up to 100 GiB replace each other, so that pages move at every row."""
    sizes = [0] * 8
    for index in itertools.count():
        slot = index * 5 % 8
        if sizes[slot]:
            yield "free", slot + 1, sizes[slot]
        sizes[slot] = (1 + index * index * 7919 % 100_003) << 20
        yield "allocate", slot + 1, sizes[slot]


def write(path: Path, job: Callable[[], Iterator[Row]], rows: int) -> None:
    with path.open("w") as file:
        file.write("Thread,Time,Action,Pointer,Size,Stream\n")
        for action, pointer, size in itertools.islice(job(), rows):
            file.write(f"1,00:00:00.000001,{action},{pointer:#x},{size},0x0\n")


def repeat(path: Path, start: bytes, part: bytes, times: int, end: bytes = b"") -> None:
    """Packed, as a million parts at a time, so that gigabytes cost no time to write."""
    batch = min(times, 1_000_000)
    middle = gzip.compress(part * batch, 1) * (times // batch)
    path.write_bytes(gzip.compress(start) + middle + gzip.compress(end))


PAIR = b"allocate,0x100,4096,0\nfree,0x100,4096,0\n"
SMALL = b"allocate,0x2,1000,0\n"
CALL = b'{"ph":"X","cat":"cpu_op","name":"aten::mm","tid":1,"ts":1,"dur":1},\n'
WORST: dict[str, Callable[[Path], None]] = {
    "1.9 million live blocks": partial(write, job=hoarding, rows=1_900_000),
    "29 million live blocks": partial(write, job=hoarding, rows=29_000_000),
    "29 million rows of training": partial(write, job=training, rows=29_000_000),
    "110 million rows": partial(repeat, start=HEADER, part=PAIR, times=55_000_000),
    "29 million failures": partial(
        repeat, start=HEADER + SMALL, part=b"allocate failure,0,4096,0\n", times=29_000_000
    ),
    "A million rows that move pages": partial(write, job=churning, rows=1_000_000),
    "14 million lifetimes": partial(
        repeat, start=b"start,end,size\n", part=b"1,2,3\n", times=14_000_000
    ),
    "30 million strings": partial(
        repeat, start=b"\x80\x04]", part=b"\x8c\x08a string\x94a", times=30_000_000, end=b"."
    ),
    "Tuples 90 million deep": partial(
        repeat, start=b"\x80\x04)", part=b"\x85", times=90_000_000, end=b"."
    ),
    "6 GB of memo entries": partial(repeat, start=b"\x80\x04]", part=b"q\0", times=3_000_000_000),
    "6 GB of memo look-ups": partial(
        repeat, start=b"\x80\x04]\x94", part=b"h\0a", times=2_000_000_000
    ),
    "100 million profiler events": partial(
        repeat, start=b'{"traceEvents":[', part=CALL, times=100_000_000
    ),
    "9 GB in one line": partial(repeat, start=b"", part=b"no error " * 10, times=100_000_000),
}


class Run(NamedTuple):
    status: int
    last_words: str
    wall: float
    cpu: float
    mib: float


def measure(command: list[str], cap: int = resource.RLIM_INFINITY) -> Run:
    start = time.monotonic()
    limit = partial(resource.setrlimit, resource.RLIMIT_AS, (cap, cap))
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=errors, preexec_fn=limit
        )
        _, status, usage = os.wait4(process.pid, 0)
        errors.seek(0)
        words = errors.read().strip().rpartition(": ")[2]
    wall, cpu = time.monotonic() - start, usage.ru_utime + usage.ru_stime
    return Run(os.waitstatus_to_exitcode(status), words, wall, cpu, usage.ru_maxrss / 1024)


def long_logs(command: str, names: list[str], lengths: list[int], folder: str) -> None:
    print(f"| CPU s / peak MiB | {' | '.join(names)} | The page, kB |")
    print("|---" * (len(names) + 2) + "|")
    log, page = Path(folder, "log.csv"), Path(folder, "page.html")
    options = {"replay": ["--device=mock", "--passes=1"], "explain": [f"--report={page}"]}
    for job, rows in itertools.product([training, leaking, hoarding], lengths):
        write(log, job, rows)
        cells = []
        for name in names:
            run = measure([command, name, str(log), "--no-limits", *options.get(name, [])])
            if run.status:
                raise SystemExit(f"{name} failed: {run.last_words}")
            cells.append(f"{run.cpu:.1f} / {run.mib:.0f}")
        size = f"{page.stat().st_size / 1e3:.0f}" if "explain" in names else ""
        print(f"| {job.__name__}, {rows:,} rows | {' | '.join(cells)} | {size} |", flush=True)


def worst_files(command: str, names: list[str], chosen: list[str], folder: str) -> None:
    print("| Worst files | Status | Wall s | CPU s | Peak MiB | Last words |")
    print("|---" * 6 + "|")
    path, runs = Path(folder, "file"), []
    for title, make in WORST.items():
        if chosen and not any(words in title for words in chosen):
            continue
        make(path)
        for name in names:
            device = ["--device=mock"] if name == "replay" else []
            run = measure([command, name, str(path), *device], CAP)
            runs.append(run)
            figures = f"{run.wall:.1f} | {run.cpu:.1f} | {run.mib:.0f} | {run.last_words}"
            print(f"| {title}: {name} | {run.status} | {figures} |", flush=True)
    if not runs:
        raise SystemExit(f"no file has such a title: there are {', '.join(WORST)}")
    cpu, mib = max(run.cpu for run in runs), max(run.mib for run in runs)
    print(f"| The most | | | {cpu:.1f} | {mib:.0f} | |")
    if cpu >= 60 or any(run.status not in (0, 1, 2) for run in runs):
        raise SystemExit("a command crashed, or took more than a minute")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", default=str(ROOT / "target/release/tightfit"))
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    names = ["replay", "explain", "compare"]
    parser.add_argument("--run", nargs="+", choices=names, default=names)
    parser.add_argument("--worst", nargs="*", metavar="WORDS", help="all, or those so titled")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.worst is None:
            long_logs(args.command, args.run, args.rows, folder)
        else:
            worst_files(args.command, args.run, args.worst, folder)


if __name__ == "__main__":
    main()
