"""The runs behind workloads.py."""

import hashlib
from itertools import pairwise
from random import Random

import torch
from answering import answer_requests, peaks
from jobs import JOBS
from workers import Answer


def mark() -> torch.cuda.Event:
    """The time at which the GPU ends the work queued so far. The host does not wait."""
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def run(job: str, exact: bool = False) -> Answer:
    """An exact run is deterministic, and hashes every step's result."""
    torch.use_deterministic_algorithms(exact)
    digest = hashlib.sha256()
    steps = JOBS[job](Random(7))
    torch.cuda.synchronize()
    marks = [mark()]
    for result in steps:
        if exact:
            if not result.isfinite().all():
                raise RuntimeError(f"step {len(marks)} gave a result that is not finite")
            digest.update(result.cpu().reshape(-1).view(torch.uint8).numpy())
        del result
        marks.append(mark())
    torch.cuda.synchronize()
    steps_ms = [round(start.elapsed_time(end), 3) for start, end in pairwise(marks)]
    return {"steps_ms": steps_ms, "digest": digest.hexdigest(), **peaks()}


if __name__ == "__main__":
    answer_requests(run)
