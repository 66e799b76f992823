"""Gives each allocator a process of its own, which answers each request in one line."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

Answer = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Allocator:
    # As PyTorch reports it.
    backend: str
    settings: str = ""

    def start(self, script: str, *arguments: str) -> subprocess.Popen[str]:
        """Runs a script of this folder, with pipes to its standard input and output."""
        is_ours = self.backend == "tightfit"
        variables = {k: v for k, v in os.environ.items() if k != "PYTORCH_ALLOC_CONF"}
        variables["TIGHTFIT"] = self.settings if is_ours else ""
        variables["PYTORCH_CUDA_ALLOC_CONF"] = "" if is_ours else self.settings
        variables["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        runner = ["-m", "tightfit"] if is_ours else []
        command = [sys.executable, *runner, str(Path(__file__).with_name(script)), *arguments]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, text=True)


OURS, DEFAULT, EXPANDABLE = "tightfit", "PyTorch", "expandable"
ALLOCATORS = {
    OURS: Allocator("tightfit"),
    DEFAULT: Allocator("native"),
    EXPANDABLE: Allocator("native", "expandable_segments:True"),
}


class JobError(Exception):
    pass


class Workers:
    def __init__(self, script: str, allocators: dict[str, Allocator]) -> None:
        self._script, self._allocators = script, allocators
        self._processes = {name: one.start(script) for name, one in allocators.items()}
        self.failures: list[str] = []

    def ask(self, names: Iterable[str], **request: object) -> dict[str, Answer]:
        """Has these allocators run a job at the same time. Only a limit excuses running out."""
        answers: dict[str, Answer] = {name: {} for name in names}
        for name in answers:
            print(json.dumps(request), file=self._processes[name].stdin, flush=True)
        for name in answers:
            line = next(iter(self._processes[name].stdout or []), "")
            if not line:
                self._processes[name] = self._allocators[name].start(self._script)
            answers[name] = json.loads(line) if line else {"error": "the process ended"}
            print(name, request, answers[name], file=sys.stderr, flush=True)
        for name, answer in answers.items():
            if "error" in answer and not ("limit" in request and answer.get("is_out_of_memory")):
                raise JobError(f"{name} failed at {request}: {answer['error']}")
            if answer["allocator"] != self._allocators[name].backend:
                raise JobError(f"{name} ran with the allocator {answer['allocator']}")
        return answers

    def ask_one(self, name: str, **request: object) -> Answer:
        return self.ask([name], **request)[name]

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
        """Exits if anything has failed."""
        for name, process in self._processes.items():
            process.communicate()
            if process.returncode != 0:
                self.failures.append(f"{name} exited with status {process.returncode}")
        if self.failures:
            sys.exit("\n".join(self.failures))


def table(title: str, columns: Iterable[str], rows: dict[str, list[str]]) -> None:
    header = [title, *columns]
    lines = [header, ["---"] * len(header), *([name, *cells] for name, cells in rows.items())]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)
