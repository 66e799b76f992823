"""Sends tensors to a worker, which keeps them while this process lets go and allocates again."""

import torch
import torch.multiprocessing as multiprocessing


def work(inbox, outbox):
    large, small = inbox.get(), inbox.get()
    small += 1
    torch.cuda.synchronize()
    outbox.put("received")
    inbox.get()
    outbox.put((bool((large == 7).all()), torch.cuda.get_allocator_backend()))


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    worker = context.Process(target=work, args=(inbox, outbox))
    worker.start()
    large, small = torch.full((64 << 20,), 7.0, device="cuda"), torch.zeros(3, device="cuda")
    inbox.put(large)
    inbox.put(small)
    assert outbox.get(timeout=100) == "received" and small.tolist() == [1, 1, 1]
    del large
    torch.cuda.empty_cache()
    others = [torch.zeros(64 << 20, device="cuda") for _ in range(3)]
    torch.cuda.synchronize()
    inbox.put("again")
    print(*outbox.get(timeout=100))
    worker.join()
