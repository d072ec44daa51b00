"""The examples of examples/pytorch, which compare their results with a single process's."""

import contextlib
import io
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from torch_ranks import on_processes

EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "pytorch"


def run_example(rank, name, *arguments):
    """Its output, and the collectives that its first group ended with."""
    histories, shutdown = [], dist.ProcessGroup.shutdown

    def remember(group):
        histories.append(group.hetra_group.last_calls())
        shutdown(group)

    sys.argv[1:] = arguments
    with (
        mock.patch.object(dist.ProcessGroup, "shutdown", remember),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return output.getvalue(), histories[-1]


@pytest.mark.parametrize(
    ("hosts", "command", "collective"),
    [
        ("aa", "data_parallel.py ddp", "all-reduce"),
        ("aab", "data_parallel.py ddp", "all-reduce"),
        ("aaa", "data_parallel.py fsdp", "reduce-scatter"),
        ("aa", "tensor_parallel.py", "all-reduce"),
        ("aa", "llama.py", "all-reduce"),
    ],
)
def test_an_example_matches_a_single_process_by_way_of_hetra(hosts, command, collective):
    results = on_processes(hosts, run_example, *command.split(), backend=None)
    for rank, (output, history) in enumerate(results):
        assert f"rank {rank} of {len(hosts)}: " in output
        assert collective in history
