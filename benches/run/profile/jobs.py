"""The Python programs that profile.py runs. It finds lines by their `@` marks."""

import sys
import time
from importlib import import_module


def train() -> None:
    """For each line `BATCH LENGTH STEPS` of input, prints the seconds that each step took."""
    torch = import_module("torch")
    with torch.device("cuda"):
        layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 12)
    optimizer = torch.optim.AdamW(model.parameters())
    for line in sys.stdin:
        batch, length, steps = map(int, line.split())
        times = []
        for _ in range(steps):
            start = time.perf_counter()
            inputs = torch.randn(batch, length, 768, device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(inputs).square().mean()  # @forward
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        print(*times, flush=True)


def tensor() -> None:
    torch = import_module("torch")
    print(torch.empty(1 << 28, device="cuda").shape)  # @tensor


def array() -> None:
    cupy = import_module("cupy")
    print(cupy.empty(1 << 28, dtype="float32").shape)  # @array


if __name__ == "__main__":
    {"train": train, "tensor": tensor, "array": array}[sys.argv[1]]()
