"""Measure tightfit beside its peers on a CUDA machine, and print Markdown tables.

Needs g++, the CUDA toolkit's headers, PyTorch, and RMM unpacked in a folder.
`scripts/gpu.sh` provides the arguments.
"""

import argparse
import csv
import gzip
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

PASSES = 8
THREADS = 8
THREADED_TRACE = "llama-generate"
LIMIT_PERCENTS = range(101, 151)
OURS, UNLIMITED, EXPANDABLE = "tightfit", "tightfit, unlimited slack", "PyTorch expandable"
# The program, its name for the peer, and PyTorch's setting.
PEERS = {
    "PyTorch": ("torch", "torch", ""),
    EXPANDABLE: ("torch", "torch", "expandable_segments:True"),
    "cuMemAllocAsync": ("torch", "driver", ""),
    "RMM pool": ("rmm", "pool", ""),
    "RMM arena": ("rmm", "arena", ""),
}

Figures = dict[str, float]
Table = dict[str, dict[str, float]]


@dataclass
class Trace:
    """A clean RMM log, and the same operations in the form that the peers' harness reads."""

    path: Path
    operations: str
    count: int
    peak: int

    @property
    def name(self) -> str:
        return self.path.name.split(".")[0]

    @classmethod
    def load(cls, path: Path) -> "Trace":
        live: dict[str, tuple[int, int, int]] = {}
        streams: dict[str, int] = {}
        spare: list[int] = []
        rows, in_use, peak = [], 0, 0
        with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as text:
            for row in csv.DictReader(text):
                if row["Action"] == "allocate":
                    slot = spare.pop() if spare else len(live)
                    stream = streams.setdefault(row["Stream"], len(streams))
                    live[row["Pointer"]] = block = (slot, stream, int(row["Size"]))
                    rows.append((0, *block))
                    in_use += block[2]
                    peak = max(peak, in_use)
                elif row["Action"] == "free":
                    block = live.pop(row["Pointer"])
                    rows.append((1, *block))
                    spare.append(block[0])
                    in_use -= block[2]
        rows += [(1, *block) for block in live.values()]
        return cls(path, "\n".join(" ".join(map(str, row)) for row in rows), len(rows), peak)


def build_peers(rmm: Path, into: Path) -> None:
    nvcc, torch_spec = shutil.which("nvcc"), importlib.util.find_spec("torch")
    if nvcc is None or torch_spec is None or torch_spec.origin is None:
        sys.exit("the peers need nvcc on the PATH, and PyTorch")
    cuda, torch = Path(nvcc).resolve().parents[1], Path(torch_spec.origin).parent
    librmm, logger = rmm.resolve() / "librmm", rmm.resolve() / "rapids_logger"

    def start(
        name: str, includes: list[Path], folders: list[Path], libraries: list[str]
    ) -> "subprocess.Popen[bytes]":
        source = Path(__file__).parent / "peers" / f"{name}.cpp"
        command = ["g++", "-O2", "-std=c++20", str(source), "-o", str(into / name)]
        command += [f"-I{folder}" for folder in [*includes, cuda / "include"]]
        for folder in [*folders, cuda / "lib64"]:
            command += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
        command += [f"-L{cuda}/lib64/stubs", *(f"-l{x}" for x in [*libraries, "cudart", "cuda"])]
        return subprocess.Popen(command)

    builds = [
        start("torch", [torch / "include"], [torch / "lib"], ["c10", "c10_cuda"]),
        start(
            "rmm",
            [librmm / "include/rapids", librmm / "include", logger / "include"],
            [librmm / "lib64", logger / "lib64"],
            ["rmm", "rapids_logger"],
        ),
    ]
    if any([build.wait() for build in builds]):
        sys.exit("the peers did not build")


@dataclass
class Bench:
    tightfit: Path
    peers: Path
    repeats: int

    def replay(self, trace: Trace, *options: str, device: str = "cuda") -> Figures | None:
        """tightfit's report, or None if it ran out of memory."""
        command = [str(self.tightfit), "replay", str(trace.path), "--json", "--device", device]
        done = subprocess.run([*command, *options], capture_output=True, text=True, check=False)
        if done.returncode == 1 and "out of device memory" in done.stderr:
            return None
        if done.returncode:
            sys.exit(done.stderr)
        report: Figures = json.loads(done.stdout)
        if report["ops"] != trace.count * report["threads"]:
            sys.exit(f"{trace.name}: tightfit and the peers would replay different operations")
        return report

    def run_peer(self, peer: str, trace: Trace, arguments: Sequence[str]) -> str:
        program, _, setting = PEERS[peer]
        return subprocess.run(
            [self.peers / program, *arguments],
            input=trace.operations,
            env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout

    def once(self, allocator: str, trace: Trace, threads: int) -> Figures:
        if allocator in PEERS:
            arguments = [PEERS[allocator][1], str(threads), str(PASSES)]
            figures: Figures = json.loads(self.run_peer(allocator, trace, arguments))
            return figures
        slack = ["--slack", "unlimited"] if allocator == UNLIMITED else []
        report = self.replay(trace, "--passes", str(PASSES), "--threads", str(threads), *slack)
        return report or sys.exit(f"{trace.name} does not fit on this GPU")

    def measure(self, allocators: list[str], trace: Trace, threads: int = 1) -> Table:
        """Medians over the repeats, and the best warm time. The allocators take turns."""
        rounds = [
            {a: self.once(a, trace, threads) for a in allocators} for _ in range(self.repeats)
        ]
        return {
            allocator: {
                key: statistics.median(figures[allocator][key] for figures in rounds)
                for key, value in rounds[0][allocator].items()
                if not isinstance(value, str)
            }
            | {"best": min(figures[allocator]["warm_ns_per_op"] for figures in rounds)}
            for allocator in allocators
        }

    def lowest_limits(self, trace: Trace) -> Figures:
        limits = [str(trace.peak * percent // 100) for percent in LIMIT_PERCENTS]
        fits = (self.replay(trace, "--passes", "1", "--limit", limit) for limit in limits)
        found = {OURS: next((index for index, report in enumerate(fits) if report), -1)}
        for peer in ["PyTorch", EXPANDABLE]:
            found[peer] = int(self.run_peer(peer, trace, ["limit", *limits]))
        return {name: LIMIT_PERCENTS[i] / 100 if i >= 0 else 0 for name, i in found.items()}


def show(title: str, table: Table, digits: int, mean: bool = True) -> None:
    """Print a table. A figure of 0 in one with a mean stands for none."""
    columns = list(next(iter(table.values())))
    rows = {name: list(row.values()) for name, row in table.items()}
    if mean:
        by_column = zip(*rows.values(), strict=True)
        rows["geometric mean"] = [statistics.geometric_mean(c) if all(c) else 0 for c in by_column]

    def line(cells: Iterable[str]) -> None:
        print("| " + " | ".join(cells) + " |")

    print(f"\n{title}\n")
    line(["", *columns])
    line(["---"] * (len(columns) + 1))
    for name, row in rows.items():
        line([name, *(f"{x:.{digits}f}" if x or not mean else "-" for x in row)])
    sys.stdout.flush()


def compare(bench: Bench, traces: list[Trace]) -> None:
    results = {trace.name: bench.measure([OURS, UNLIMITED, *PEERS], trace) for trace in traces}
    peaks = {trace.name: trace.peak for trace in traces}

    def each(figure: Callable[[str, Figures], float]) -> Table:
        return {t: {a: figure(t, f) for a, f in row.items()} for t, row in results.items()}

    memory = each(lambda trace, figures: figures["peak_reserved_bytes"] / peaks[trace])
    show("Peak reserved / peak requested", memory, 3)
    early = {
        trace: {peer: row[peer]["first_pass_reserved_bytes"] / peaks[trace] for peer in PEERS}
        for trace, row in results.items()
    }
    show("The same for the peers, after one pass", early, 3)
    for key, runs in [("best", "best"), ("warm_ns_per_op", "median")]:
        warm = {t: {a: figures[key] for a, figures in row.items()} for t, row in results.items()}
        show(f"Warm ns per operation, {runs} run", warm, 1)
        speedups = {
            trace: {own: min(row[peer] for peer in PEERS) / row[own] for own in [OURS, UNLIMITED]}
            for trace, row in warm.items()
        }
        show(f"Times faster than the trace's fastest peer, {runs} run", speedups, 2)
    show("First pass, ms", each(lambda _, figures: figures["first_pass_ms"]), 1)

    details = {}
    for trace in traces:
        ours, mock = results[trace.name][OURS], bench.replay(trace, device="mock") or {}
        details[trace.name] = {
            "driver calls in all warm passes": ours["warm_backend_calls"],
            "mean warm ns per operation": ours["warm_mean_ns_per_op"],
            "mock's peak less CUDA's": mock["peak_reserved_bytes"] - ours["peak_reserved_bytes"],
        }
    show("tightfit in detail", details, 0, mean=False)


def compare_threads(bench: Bench, trace: Trace) -> None:
    results = bench.measure([OURS, "PyTorch", EXPANDABLE, "cuMemAllocAsync"], trace, THREADS)
    table = {
        allocator: {
            "million operations a second": 1e3 / figures["warm_ns_per_op"],
            "peak reserved, GiB": figures["peak_reserved_bytes"] / 2**30,
        }
        for allocator, figures in results.items()
    }
    show(f"{THREADS} threads, each replaying {trace.name}", table, 2, mean=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tightfit", type=Path, required=True, help="the tightfit command")
    parser.add_argument("--rmm", type=Path, required=True, help="holds librmm and rapids_logger")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", type=Path, required=True, help="keeps the built peers")
    parser.add_argument("--only", choices=["build", "traces", "threads", "limits"])
    parser.add_argument("traces", type=Path, nargs="+")
    arguments = parser.parse_args()
    traces = [Trace.load(path) for path in arguments.traces]
    if not all((arguments.peers / program).exists() for program, _, _ in PEERS.values()):
        arguments.peers.mkdir(parents=True, exist_ok=True)
        build_peers(arguments.rmm, arguments.peers)
    bench = Bench(arguments.tightfit, arguments.peers, arguments.repeats)
    if arguments.only in (None, "traces"):
        compare(bench, traces)
    for trace in traces:
        if arguments.only in (None, "threads") and trace.name == THREADED_TRACE:
            compare_threads(bench, trace)
    if arguments.only in (None, "limits"):
        limits = {trace.name: bench.lowest_limits(trace) for trace in traces}
        show("Lowest limit that completes one pass / peak requested", limits, 2)


if __name__ == "__main__":
    main()
