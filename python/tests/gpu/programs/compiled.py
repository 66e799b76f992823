"""Runs a job under `reduce-overhead`, and prints its results and then its peak reserved bytes."""

import sys

import torch


def train():
    layers = [torch.nn.TransformerEncoderLayer(256, 4, dropout=0, batch_first=True) for _ in "ab"]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loss_of = torch.compile(lambda x: model(x).sin().mean(), mode="reduce-overhead", dynamic=False)
    # A new shape is recorded after another was replayed, which takes a checkpoint.
    for length in [64, 64, 64, 32, 32, 32, 64]:
        optimizer.zero_grad()
        (loss := loss_of(torch.randn(16, length, 256, device="cuda"))).backward()
        optimizer.step()
        print(loss.item().hex())


def generate():
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=4, **sizes))
    prompt = torch.randint(3, 1000, (2, 16), device="cuda")
    for _ in range(2):
        options = {"do_sample": False, "max_new_tokens": 24, "cache_implementation": "static"}
        print(model.cuda().eval().generate(prompt, **options).tolist())


torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
{"train": train, "generate": generate}[sys.argv[1]]()
print(torch.cuda.max_memory_reserved())
