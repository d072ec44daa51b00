"""Two ranks under torchrun. In the first attempt rank 1 crashes while rank 0 creates a group."""

import os

import torch
import torch.distributed as dist

from hetra.comm import Group

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
kept = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
rank = int(os.environ["RANK"])
if (attempt, rank) == (0, 1):
    while not any("hetra/" in key for key in kept.list_keys()):
        pass
    os._exit(1)
assert attempt == 0 or any("hetra/" in key for key in kept.list_keys())

with Group.from_torch(dist.ProcessGroup(kept, rank, 2)) as stored, Group() as launched:
    sums = [int(group.all_reduce(torch.tensor([rank + 1.0]))) for group in (stored, launched)]
os.write(1, f"attempt {attempt}: sums {sums[0]} and {sums[1]}\n".encode())
