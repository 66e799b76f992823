"""A trainer and a graph-captured generator take turns on a GPU that cannot hold both.

TIGHTFIT=limit=3GiB python take_turns.py
"""

import torch

import tightfit

WIDTH, LAYERS, BATCH, CACHE = 4096, 8, 256, 1024


def network() -> torch.nn.Module:
    layers = [torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(LAYERS)]
    return torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.Tanh())))


def main() -> None:
    tightfit.torch.install()
    # These two stay on the GPU all the time.
    model, samples = network(), torch.zeros(BATCH, WIDTH, device="cuda")

    # The generator's cache is 2 GiB, and is worth nothing between its turns.
    graph = torch.cuda.CUDAGraph()
    with tightfit.tag("generator"), torch.no_grad():
        cache = torch.zeros(CACHE, BATCH, WIDTH, device="cuda", dtype=torch.float16)
        with torch.cuda.graph(graph):
            cache[1:8] = cache[:7].clone()
            cache[0] = model(torch.randn_like(samples) + cache[1])
            samples.copy_(cache[:8].mean(0))

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, foreach=False)
    for turn in range(3):
        for _ in range(8):
            graph.replay()
        tightfit.sleep("generator", keep=False)

        # The gradients and the optimizer's state are 1.5 GiB, and the state must be kept.
        if turn > 0:
            tightfit.wake("trainer")
        with tightfit.tag("trainer"):
            loss = torch.nn.functional.mse_loss(model(samples), samples)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"turn {turn}: loss {loss.item():.6f}")
        tightfit.sleep("trainer")
        tightfit.wake("generator")
    print(f"at most {tightfit.stats()['peak_reserved'] / 2**30:.2f} GiB reserved")


if __name__ == "__main__":
    main()
