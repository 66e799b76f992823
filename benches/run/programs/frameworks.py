"""The Python programs that check.py runs. They speak as rounds.hpp describes."""

import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

Round = Callable[[], float]


def training(torch: Any) -> Round:  # noqa: ANN401
    """The gradients of a residual network, for batches of three sizes."""
    torch.manual_seed(0)
    weights = [
        (torch.randn(2048, 2048, device="cuda") / 45).bfloat16().requires_grad_() for _ in range(16)
    ]
    inputs = torch.randn(8192, 2048, device="cuda").bfloat16()

    def step(rows: int) -> float:
        x = inputs[:rows]
        for weight in weights:
            x = x + torch.tanh(x @ weight)
        gradients = torch.autograd.grad(x.float().square().mean(), weights)
        return float(sum(gradient.float().abs().sum() for gradient in gradients))

    return lambda: sum(step(rows) for rows in (3072, 8192, 5120))


def sorting(cupy: Any) -> Round:  # noqa: ANN401
    keys = cupy.arange(1 << 25, dtype="int64")

    def step(length: int) -> float:
        return float(cupy.sort(keys[:length] * 40503 % 99991)[length // 2 :].sum())

    return lambda: step(len(keys) // 3) + step(len(keys))


def allocating(cuda: Any) -> Round:  # noqa: ANN401
    """Blurs the last window of a large table, into a new array each time."""
    length, window = 1 << 28, 1 << 22
    # numba-cuda 0.30 asks for a name that NumPy 2.5 has dropped.
    numpy = vars(import_module("numpy"))
    numpy.setdefault("row_stack", numpy["vstack"])

    def fill(table: Any) -> None:  # noqa: ANN401
        at = cuda.grid(1)
        table[at] = at % 1009

    def blur(source: Any, target: Any) -> None:  # noqa: ANN401
        at = cuda.grid(1)
        target[at] = source[source.size - 1 - at] + source[at // 2]

    table, kernel = cuda.device_array(length, "float32"), cuda.jit(blur)[window // 256, 256]
    cuda.jit(fill)[length // 256, 256](table)

    def step() -> float:
        source = table
        for _ in range(4):
            target = cuda.device_array(window, "float32")
            kernel(source, target)
            source = target
        return float(source[-1024:].copy_to_host().sum())

    return step


def layers(jax: Any) -> Round:  # noqa: ANN401
    numpy, side = jax.numpy, 4096

    def pattern(seed: int) -> Any:  # noqa: ANN401
        angles = numpy.arange(side * side, dtype="float32") * 0.37 + seed
        return numpy.sin(angles).reshape(side, side) / 64

    weights = list(map(jax.jit(pattern), range(12)))
    layer = jax.jit(lambda x, weight: x + numpy.tanh(x @ weight))
    total = jax.jit(lambda x: numpy.abs(x).sum())

    def step() -> float:
        x = weights[0]
        for weight in weights:
            # Otherwise the peak would depend on how far the host runs ahead.
            x = layer(x, weight).block_until_ready()
        return float(total(x))

    return step


def holding(jax: Any) -> Round:  # noqa: ANN401
    """Fills as many GiB as the second argument says. The result is the size of JAX's own pool."""
    fill = jax.jit(lambda value: jax.numpy.full(1 << 28, value, "float32"))
    arrays = [fill(float(index)) for index in range(int(sys.argv[2]))]

    def step() -> float:
        if [float(array[-1]) for array in arrays] != list(range(len(arrays))):
            sys.exit("an array has changed")
        return float(jax.devices()[0].memory_stats()["pool_bytes"])

    return step


JOBS = {
    "training": ("torch", training),
    "sorting": ("cupy", sorting),
    "allocating": ("numba.cuda", allocating),
    "layers": ("jax", layers),
    "holding": ("jax", holding),
}


def main() -> None:
    module, prepare = JOBS[sys.argv[1]]
    framework, job = import_module(module), None
    for count in map(int, sys.stdin):
        job = job or (prepare(framework) if count else None)
        start = time.perf_counter()
        results = [job() for _ in range(count)] if job else []
        seconds = (time.perf_counter() - start) / max(count, 1)
        print("rounds", seconds, results[-1] if results else 0, flush=True)


if __name__ == "__main__":
    main()
