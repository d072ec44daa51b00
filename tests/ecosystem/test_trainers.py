"""Unchanged training scripts, with gloo and with Hetra in its place."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
COMMANDS = {
    "Hugging Face": [*TORCHRUN, "--nproc-per-node=2", HERE / "hugging_face_trainer.py"],
    "Lightning": [HERE / "lightning_trainer.py"],  # which starts its second rank itself
}


def train(command, folder, **variables):
    """The weights, and what went to standard error."""
    folder.mkdir()
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, *command, folder],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return torch.load(folder / "weights.pt"), result.stderr


@pytest.mark.parametrize("trainer", COMMANDS)
def test_a_trainer_reaches_gloos_weights_by_way_of_hetra(trainer, tmp_path):
    expected, _ = train(COMMANDS[trainer], tmp_path / "gloo")
    trace = tmp_path / "trace.json"
    found, messages = train(
        COMMANDS[trainer], tmp_path / "hetra", HETRA_REPLACE="gloo", HETRA_TRACE=str(trace)
    )
    assert messages.count("hetra: replacing gloo") == 1
    assert trace.read_text().count("all-reduce") >= 2 * 16  # ranks times steps
    torch.testing.assert_close(found, expected, rtol=0, atol=0)  # two terms have one sum
