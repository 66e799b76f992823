"""Imports PyTorch, forks, and uses the GPU only in the child."""

import multiprocessing
import sys

import torch


def work():
    for _ in range(16):
        torch.ones(64 << 20, dtype=torch.uint8, device="cuda")
    print(torch.cuda.get_allocator_backend(), torch.cuda.memory_allocated())


child = multiprocessing.get_context("fork").Process(target=work)
child.start()
child.join()
sys.exit(child.exitcode)
