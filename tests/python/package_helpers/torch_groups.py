"""Three ranks, which make workspaces from PyTorch's groups in every way."""

import os
import sys

import torch
import torch.distributed as dist

from hetra import comm
from hetra.comm.mnnvl import TorchDistBackend

# Forked, so that PyTorch is imported once. Each rank is the parent of the next.
rank, size = 0, 3
while rank < size - 1 and os.fork() == 0:
    rank += 1
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=size)
pair = dist.new_group([1, 2])
# One with no back end at all stands for NCCL's, which would not take a tensor on the CPU either.
bare = dist.ProcessGroup(dist.PrefixStore("bare", dist.group.WORLD.get_group_store()), rank, size)


def total(**arguments):
    with torch.inference_mode(), comm.AllReduceFusionContext(**arguments) as workspace:
        x = torch.full((70, 1024), 2.0**rank)
        return int(comm.allreduce_fusion(x, workspace, 0).unique())


# The default group wins over the variables of a shell that srun started.
os.environ.update(SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="4", SLURM_STEP_ID="0")
for hosts in (1, 2):
    os.environ["HETRA_HOST"] = f"host{rank % hosts}"
    assert total(world_size=size, rank=rank) == total(group=bare) == 7
    assert rank == 0 or total(comm_backend=TorchDistBackend(pair), rank=rank - 1) == 6

backend = TorchDistBackend()
assert (backend.Get_rank(), backend.Get_size()) == (rank, size)
with torch.inference_mode():
    assert (backend.allgather(rank), backend.bcast(rank, 2)) == ([0, 1, 2], 2)
alive_at_exit = comm.Group.from_torch()
alive_at_exit.barrier()
backend.barrier()
dist.destroy_process_group()
print("passed", flush=True)
if rank < size - 1:
    assert os.wait()[1] == 0
