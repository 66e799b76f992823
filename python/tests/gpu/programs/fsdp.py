"""Trains with FSDP2 on one NCCL rank, and prints the losses."""

import torch
import torch.distributed as distributed
from torch.distributed.fsdp import fully_shard

distributed.init_process_group("nccl", device_id=torch.device("cuda", 0))
torch.manual_seed(0)
model = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(6)]).cuda()
for module in [*model, model]:
    fully_shard(module)
optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(64, 512, device="cuda")
for _ in range(8):
    optimizer.zero_grad()
    (loss := model(x).square().mean()).backward()
    optimizer.step()
    print(loss.item().hex())
distributed.destroy_process_group()
