"""Runs jobs under one allocator. It reads a request from each line, and answers in one line."""

import gc
import hashlib
import json
import os
import sys
from itertools import pairwise
from random import Random

import torch
from jobs import JOBS


def mark() -> torch.cuda.Event:
    """The time at which the GPU ends the work queued so far. The host does not wait."""
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def run(job: str, exact: bool = False, limit: int | None = None) -> dict[str, object]:
    """One run from an empty pool. An exact one is deterministic, and hashes every step's result."""
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(
        limit / torch.cuda.mem_get_info()[1] if limit else 1.0
    )
    torch.use_deterministic_algorithms(exact)
    torch.manual_seed(0)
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
    stats = torch.cuda.memory_stats()
    peaks = {name: stats[f"{name}_bytes.all.peak"] for name in ("requested", "reserved")}
    return {"steps_ms": steps_ms, "digest": digest.hexdigest(), **peaks}


def main() -> None:
    # Libraries print too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Collections would otherwise walk the libraries' objects, in the middle of timed steps.
    gc.freeze()
    for line in sys.stdin:
        try:
            answer = run(**json.loads(line))
        except RuntimeError as error:
            is_out = isinstance(error, torch.OutOfMemoryError)
            answer = {"error": str(error)[:500], "is_out_of_memory": is_out}
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        answer["allocator"] = torch.cuda.get_allocator_backend()
        answer["left_reserved"] = torch.cuda.memory_reserved()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
