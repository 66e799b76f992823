"""Programs that a benchmark starts and talks to, and the GPU as it is seen from outside of them."""

import contextlib
import ctypes
import functools
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path

START = time.monotonic()
MIB = 1 << 20
# How much of a program's output an error shows.
TAIL = 2500


def elapsed() -> float:
    return time.monotonic() - START


def tool(name: str) -> str:
    return shutil.which(name) or f"/usr/local/cuda/bin/{name}"


class Child:
    """A program that is killed, with all that it started, `until` seconds into the benchmark."""

    def __init__(
        self, *command: str | Path, until: float, variables: Mapping[str, str] | None = None
    ) -> None:
        if elapsed() > until:
            raise RuntimeError("no time was left to start it")
        self.errors = tempfile.TemporaryFile()
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            env={**os.environ, **(variables or {})},
            errors="replace",
            start_new_session=True,
        )
        self.is_late = False
        self.timer = self.alarm(until - elapsed())

    def alarm(self, seconds: float) -> threading.Timer:
        def ring() -> None:
            self.is_late = True
            self.kill()

        timer = threading.Timer(seconds, ring)
        timer.daemon = True
        timer.start()
        return timer

    def kill(self) -> None:
        # Once it has been waited for, its id may be another's.
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def said(self) -> str:
        """Its standard error so far."""
        file = self.errors.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    def ask(self, line: str | None = None, patience: float = 60) -> str:
        """Sends a line, if there is one, and reads one."""
        assert self.process.stdin and self.process.stdout
        if line is not None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self.process.stdin.fileno(), f"{line}\n".encode())
        timer = self.alarm(patience)
        answer: str = self.process.stdout.readline()
        timer.cancel()
        if not answer:
            raise RuntimeError(f"it ended early: {self.finish()[-TAIL:]}")
        return answer

    def finish(self, must_succeed: bool = True, patience: float = 60) -> str:
        """Ends its input, and returns all that it printed."""
        timer = self.alarm(patience)
        output: str = self.process.communicate(timeout=patience + 5)[0]
        timer.cancel()
        self.timer.cancel()
        text = output + self.said()
        if must_succeed and self.process.returncode:
            why = "out of time" if self.is_late else f"exit status {self.process.returncode}"
            raise RuntimeError(f"{why}: {text[-TAIL:]}")
        return text


@functools.cache
def driver() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    """With a context. While that lives, no other process has to wake the GPU first."""
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if status := cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        raise RuntimeError(f"the driver answered {status}")
    return cuda, context


def gpu_memory() -> tuple[int, int]:
    """What is in use, and the total."""
    (cuda, context), free, total = driver(), ctypes.c_size_t(), ctypes.c_size_t()
    status = cuda.cuCtxSetCurrent(context)
    if status := status or cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)):
        raise RuntimeError(f"the driver answered {status}")
    return total.value - free.value, total.value


def used_on_gpu() -> int:
    return gpu_memory()[0]
