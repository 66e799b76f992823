"""Check `tightfit run` on a real GPU, each program beside the same one without tightfit.

It prints Markdown tables, and goes on after a row that fails. A row says FAILED for an error or
a wrong result, and MISSED for a figure beyond its target. It needs a GPU of 80 GB to itself.

  tests    the kit's tests in Rust and C
  results  equal results: plain, with a limit, and with overflow at 10% short
  costs    time and memory
  sharing  two JAX programs under limits of 45%
  profile  profile.py
"""

import argparse
import os
import sys
import tempfile
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import catalog
from child import MIB, Child, elapsed, gpu_memory
from compare import PATIENCE, Comparison, Setting, rounds, settled

PARTS = ["tests", "results", "costs", "sharing", "profile"]
# They read the driver's free memory, which other processes would change.
ALONE = ("freed_memory_counts_as_free", "the_end_of_a_context_frees_everything")
GIB = 1024 * MIB


class Tables:
    def __init__(self, setting: Setting) -> None:
        self.setting, self.is_right = setting, True

    def show(self, title: str, columns: str, rows: Iterable[Sequence[str]]) -> None:
        """Prints each row when it is there, and then what went wrong."""
        print(f"\n## {title}\n\n| {columns} |\n|{'---|' * (columns.count('|') + 1)}", flush=True)
        for row in rows:
            line = f"| {' | '.join(row)} |"
            self.is_right &= "FAILED" not in line and "MISSED" not in line
            print(line, flush=True)
        while self.setting.failures:
            print(f"\n```text\n{self.setting.failures.pop(0).strip()}\n```")
        print(f"\nAt {elapsed():.0f} s.", flush=True)


class Tests:
    """Each in a process of its own, so that one that hangs costs no other."""

    def __init__(self, kit: Path, setting: Setting, wanted: str) -> None:
        self.setting, self.variables = setting, {"TIGHTFIT_RUN_KIT": str(kit / "bin")}
        self.all = {
            line.removesuffix(": test"): program
            for program in sorted(kit.glob("tests/*"))
            for line in Child(program, "--list", "--ignored", until=30).finish().splitlines()
            if line.endswith(": test") and wanted in line
        }
        self.cells: dict[str, str] = {}

    def passes(self, name: str, until: float) -> str:
        with self.setting.slots:
            command = self.all[name], "--ignored", "--exact", name
            child = Child(*command, until=until, variables=self.variables)
            if "1 passed" not in (output := child.finish(patience=PATIENCE)):
                raise RuntimeError(output)
        return "passed"

    def run(self, alone: bool) -> None:
        until = self.setting.until if alone else self.setting.untimed_until

        def cell(name: str) -> str:
            return self.setting.attempt(name, partial(self.passes, name, until))

        names = [name for name in self.all if name.endswith(ALONE) == alone]
        # Few threads, so that programs which become ready later do not queue behind all of these.
        with ThreadPoolExecutor(1 if alone else 4) as threads:
            self.cells.update(zip(names, threads.map(cell, names), strict=True))

    def rows(self) -> list[list[str]]:
        failed = [[name, cell] for name, cell in self.cells.items() if cell != "passed"]
        passed = f"{len(self.cells) - len(failed)} of {len(self.all)} passed"
        return [*failed, ["All", passed if self.all else "FAILED: the kit has none"]]


class Sharing:
    """Each program fills 30% of the GPU, which JAX's default of 75% leaves no room for."""

    def __init__(self, setting: Setting) -> None:
        self.setting, total = setting, gpu_memory()[1]
        self.total, self.limit = total, int(0.45 * total)
        job = catalog.python("holding", str(int(0.3 * total / GIB)))
        limited = [setting.command, "run", f"--limit={self.limit}", "--", *job]
        self.pairs = [
            [Child(*command, until=setting.until, variables=catalog.JAX) for _ in range(2)]
            for command in (limited, job)
        ]

    def limited(self) -> str:
        pair = self.pairs[0]
        list(self.setting.threads.map(rounds, pair, [1, 1]))
        # By now each has been beside the whole of the other.
        pools = [rounds(child, 1)[1] for child in pair]
        used = gpu_memory()[0]
        list(self.setting.threads.map(Child.finish, pair))
        shares = " and ".join(f"{pool / self.limit:.0%}" for pool in pools)
        text = f"both ran, with {shares} of their limit; {used / self.total:.0%} of the GPU in use"
        if not all(0.73 < pool / self.limit < 0.77 for pool in pools):
            raise RuntimeError(text)
        return text

    def unlimited(self) -> str:
        first, second = self.pairs[1]
        text = f"the first took {rounds(first, 1)[1] / self.total:.0%} of the GPU"
        try:
            return f"{text}, and the second {rounds(second, 1)[1] / self.total:.0%}"
        except RuntimeError:
            if "RESOURCE_EXHAUSTED" not in second.said():
                raise
            return f"{text}, and the second ran out of memory"

    def rows(self) -> Iterable[list[str]]:
        titles = ["Under limits of 45%", "Without tightfit"]
        for title, cell, pair in zip(
            titles, [self.limited, self.unlimited], self.pairs, strict=True
        ):
            yield [title, self.setting.attempt(f"JAX: {title}", cell)]
            for child in pair:
                child.kill()
                child.process.wait()
            settled()


def profile(setting: Setting, keep: Path | None) -> bool:
    planted = setting.folder / "planted"
    setting.builds[planted].result()
    options: list[str | Path] = ["--command", setting.command, "--planted", planted]
    options += ["--keep", keep] if keep else []
    options += ["--seconds", str(min(58, setting.until - elapsed() - 1))]
    child = Child(sys.executable, Path(__file__).with_name("profile.py"), *options, until=1e6)
    print(f"\n## The profile\n\n{child.finish(must_succeed=False)}\nAt {elapsed():.0f} s.")
    return child.process.returncode == 0


def check(arguments: argparse.Namespace, folder: Path, threads: ThreadPoolExecutor) -> bool:
    kit, parts, until = arguments.kit.resolve(), arguments.parts, arguments.seconds
    programs = catalog.programs(kit, folder)
    if unknown := set(arguments.programs or []) - {program.name for program in programs}:
        sys.exit(f"no program {unknown.pop()}: use {','.join(each.name for each in programs)}")
    programs = [
        program
        for program in programs
        if program.name in (arguments.programs or [program.name])
        and ("costs" in parts or ("results" in parts and not program.is_only_timed))
    ]
    untimed_until = until * (0.6 if {"costs", "sharing", "profile"} & set(parts) else 1)
    names = [program.name for program in programs if program.command[0] == folder / program.name]
    names += ["planted"] if "profile" in parts else []
    builds = catalog.compile_all(names, folder, threads, untimed_until)
    slots = threading.Semaphore(arguments.at_once)
    setting = Setting(kit / "bin/tightfit", folder, threads, builds, slots, untimed_until, until)
    tables = Tables(setting)
    gpu_memory()

    comparisons = [Comparison(program, setting, "costs" in parts) for program in programs]
    checked = [
        each for each in comparisons if "results" in parts and not each.program.is_only_timed
    ]
    results = [threads.submit(each.results) for each in checked]
    sharing = Sharing(setting) if "sharing" in parts else None
    tests = Tests(kit, setting, arguments.tests) if "tests" in parts else None
    if tests:
        tests.run(alone=False)
    if results:
        columns = "Results | Plain | Limit of 4 GiB, with a report | Overflow at 10% short"
        tables.show("Results", columns, (row.result() for row in results))
    wait(builds.values())
    wait(side for each in comparisons for side in each.pair)

    # From here on, one thing at a time has the GPU.
    if tests:
        settled()
        tests.run(alone=True)
        tables.show("Tests", "Test | Result", tests.rows())
    if "costs" in parts:
        columns = (
            "Costs | ms a round | ms with tightfit | Share | At most | MiB | MiB with tightfit"
        )
        tables.show(
            "Time, and the process's GPU memory", columns, map(Comparison.costs, comparisons)
        )
    if sharing:
        tables.show("Two JAX programs", "Two JAX programs | Result", sharing.rows())
    if "profile" in parts:
        try:
            return profile(setting, arguments.keep) and tables.is_right
        except RuntimeError as error:
            print(f"\n```text\nThe profile FAILED: {error}\n```")
            return False
    return tables.is_right


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    listed = partial(str.split, sep=",")
    parser.add_argument("--kit", type=Path, required=True, help="what `gpu.sh build-run` made")
    parser.add_argument("--parts", type=listed, default=PARTS, help="with commas; all by default")
    parser.add_argument("--programs", type=listed, help="for `results` and `costs`, with commas")
    parser.add_argument("--tests", default="", help="only the tests with this in their name")
    parser.add_argument("--seconds", type=float, default=150, help="when all is stopped")
    parser.add_argument("--at-once", type=int, default=6, help="untimed processes on the GPU")
    parser.add_argument("--keep", type=Path, help="a folder to copy the profile's pages to")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part {unknown.pop()}: use {','.join(PARTS)}")
    os.environ.pop("TIGHTFIT", None)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(128) as threads:
        is_right = check(arguments, Path(folder), threads)
    sys.exit(not is_right)


if __name__ == "__main__":
    main()
