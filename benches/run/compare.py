"""Runs one program with and without tightfit, and compares results, time and memory."""

import json
import math
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from catalog import Program
from child import MIB, Child, used_on_gpu

# It holds every program here, and no more than that overflows.
LIMIT = 4096 * MIB
PAGE = 2 * MIB
# The seconds that one of the two runs before the other has its turn, and the turns of each.
TURN, TURNS = 0.03, 11
PATIENCE = 30


@dataclass
class Setting:
    """What all programs share."""

    command: Path
    folder: Path
    threads: ThreadPoolExecutor
    builds: dict[Path, Future[None]]
    # Held while a process does untimed work on the GPU, since many at once slow each other badly.
    slots: threading.Semaphore
    # The seconds by which the untimed work, and then everything, has to end.
    untimed_until: float
    until: float
    failures: list[str] = field(default_factory=list)

    def attempt(self, title: str, measure: Callable[[], str]) -> str:
        """A table's cell. What has gone wrong is kept for below the table."""
        try:
            return measure()
        except Exception as error:
            self.failures.append(f"{title}: {type(error).__name__}: {error}")
            return "FAILED"


def rounds(child: Child, count: int) -> tuple[float, float]:
    """The seconds of a round, and its result."""
    answer = child.ask(str(count), PATIENCE)
    while not answer.startswith("rounds "):
        answer = child.ask(None, PATIENCE)
    _, seconds, result = answer.split()
    return float(seconds), float(result)


def settled() -> int:
    """What is in use on the GPU, once that has stopped changing."""
    readings = [used_on_gpu()]
    while len(readings) < 4 or (len(set(readings[-4:])) > 1 and len(readings) < 200):
        time.sleep(0.01)
        readings.append(used_on_gpu())
    return readings[-1]


def verdict(text: str, is_right: bool) -> str:
    return text if is_right else f"{text} MISSED"


class Comparison:
    """The two timed processes start with the untimed ones, and then wait for their turn."""

    def __init__(self, program: Program, setting: Setting, is_timed: bool) -> None:
        self.program, self.setting, self.is_timed = program, setting, is_timed
        self.recordings = setting.folder / f"{program.name}.tightfit"
        sides: list[dict[str, int] | None] = [None, {}]
        self.pair = [setting.threads.submit(self.warm_up, side) for side in sides]
        self.counts = [1, 1]

    def start(self, options: dict[str, int] | None, until: float, records: bool = False) -> Child:
        """Without tightfit if there are no options. Returns when its imports are done."""
        program, setting = self.program, self.setting
        if build := setting.builds.get(Path(program.command[0])):
            build.result()
        command, variables = list(program.command), {**program.variables, "OMP_NUM_THREADS": "1"}
        if options is not None and program.linked:
            command = [program.linked]
            variables["TIGHTFIT"] = ",".join(f"{key}={size}" for key, size in options.items())
            if records:
                self.recordings.mkdir()
                variables["TIGHTFIT_RECORDINGS"] = str(self.recordings)
        elif options is not None:
            flags = [f"--{key}={size}" for key, size in options.items()]
            flags += [f"--report={self.recordings.with_suffix('.html')}"] if records else []
            command = [setting.command, "run", *flags, "--", *command]
        child = Child(*command, until=until, variables=variables)
        child.ask("0", setting.untimed_until)
        return child

    def warm_up(self, options: dict[str, int] | None) -> tuple[Child, float]:
        child = self.start(options, self.setting.until)
        with self.setting.slots:
            result = rounds(child, 3)[1]
            if not self.is_timed:
                child.finish(patience=PATIENCE)
        return child, result

    def once(self, records: bool = False, **options: int) -> tuple[float, str]:
        """The result of a whole run, and what it printed besides."""
        child = self.start(options, self.setting.untimed_until, records)
        with self.setting.slots:
            return rounds(child, 3)[1], child.finish(patience=PATIENCE)

    def equal(self, result: float, said: str) -> str:
        expected = self.pair[0].result()[1]
        if result != expected or not math.isfinite(result) or result == 0:
            raise RuntimeError(f"{result!r} for {expected!r} without tightfit: {said[-1500:]}")
        if "left to the driver" in said or "was caught" in said or "nothing came from" in said:
            raise RuntimeError(said[-1500:])
        return "equal"

    def plain(self) -> str:
        child, result = self.pair[1].result()
        return self.equal(result, child.said())

    def peak(self) -> int:
        if not (recording := next(self.recordings.glob("*.tsv"), None)):
            raise RuntimeError("the run with a limit left no recording, so the peak is not known")
        command = self.setting.command, "explain", "--json", str(recording)
        output = Child(*command, until=self.setting.untimed_until).finish()
        return int(json.JSONDecoder().raw_decode(output)[0]["peak_requested_bytes"])

    def overflowed(self) -> str:
        peak = self.peak()
        limit = int(0.9 * peak) // PAGE * PAGE
        result, said = self.once(limit=limit, overflow=LIMIT)
        if "overflow" not in said or "out of" in said:
            raise RuntimeError(f"with {limit} of {peak} bytes it did not overflow: {said[-1500:]}")
        return f"{self.equal(result, said)}, in {limit // MIB} of {peak / MIB:.0f} MiB"

    def results(self) -> list[str]:
        """The run with a limit is recorded too, which gives the peak that overflow is short of."""
        cells = {
            "with a limit": lambda: self.equal(*self.once(records=True, limit=LIMIT)),
            "with overflow": self.overflowed,
            "plain": self.plain,
        }
        limited, overflowed, plain = (
            self.setting.attempt(f"{self.program.name}, {title}", cell)
            for title, cell in cells.items()
        )
        return [self.program.title, plain, limited, overflowed]

    def time(self) -> str:
        """The two take turns, so that a drift of the machine's falls on both."""
        children = [side.result()[0] for side in self.pair]
        self.counts = [math.ceil(TURN / rounds(child, 2)[0]) for child in children]
        turns = [list(map(rounds, children, self.counts)) for _ in range(TURNS)]
        for turn in turns:
            self.equal(turn[1][1], children[1].said())
        without, pooled = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
        share = verdict(f"{pooled / without:.3f}", pooled <= self.program.most_time * without)
        return f"{without * 1e3:.3f} | {pooled * 1e3:.3f} | {share} | {self.program.most_time}"

    def footprint(self, side: int) -> int:
        """The most that the GPU held during some rounds, less what it holds without the process."""
        child = self.pair[side].result()[0]
        running, peak = self.setting.threads.submit(rounds, child, 2 * self.counts[side]), 0
        while not running.done():
            peak = max(peak, used_on_gpu())
        running.result()
        peak = max(peak, used_on_gpu())
        child.kill()
        child.finish(must_succeed=False)
        return peak - settled()

    def memory(self) -> str:
        without, pooled = self.footprint(0), self.footprint(1)
        is_right = 0 < pooled <= 1.02 * without + 64 * MIB
        return f"{without / MIB:.0f} | {verdict(f'{pooled / MIB:.0f}', is_right)}"

    def costs(self) -> list[str]:
        """Needs the GPU to itself."""
        name, attempt = self.program.name, self.setting.attempt
        time = attempt(f"{name}, time", self.time)
        memory = "" if time == "FAILED" else attempt(f"{name}, memory", self.memory)
        self.end()
        return [self.program.title, time, memory]

    def end(self) -> None:
        for side in self.pair:
            if not side.exception():
                side.result()[0].kill()
                side.result()[0].process.wait()
