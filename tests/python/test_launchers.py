"""A rank joins its own job under real launchers: nested, in containers and restarted."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from mpi_jobs import DEPS, FLAGS, ISOLATE, SETTINGS

each_mpi = pytest.mark.parametrize("mpi", ["openmpi", "mpich"])

IMAGE = ["env", "RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500"]
SLURM_SHELL = ["env", "SLURM_PROCID=0", "SLURM_STEP_NUM_TASKS=4", "SLURM_STEP_ID=0"]
SCRIPT = ["sh", "-c", '"$@"; exit $?', "sh"]
CONTAINER = ["unshare", "--pid", "--mount-proc", "--kill-child"]


def rank(before="", options=""):
    """A rank that prints its group's size, or why it has none."""
    code = f"""import os, hetra.comm
{before}
try: outcome = hetra.comm.Group({options}).size
except Exception as error: outcome = error
os.write(1, f"{{outcome}}\\n".encode())"""
    return [sys.executable, "-Sc", code]


def mpirun(mpi, count):
    return [DEPS / mpi / "bin" / "mpirun", *FLAGS[mpi], "-n", count]


@pytest.fixture
def hetra_run(build):
    return lambda count: [build / "hetra", "run", "--no-labels", "-n", count]


def lines(*command):
    result = subprocess.run(
        [*ISOLATE, *map(str, command)],
        env={**os.environ, **SETTINGS},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()


@each_mpi
def test_the_launcher_that_started_a_rank_wins_over_inherited_variables(mpi, hetra_run):
    assert lines(*IMAGE, *mpirun(mpi, 2), *SCRIPT, *rank()) == ["2"] * 2
    assert lines(*hetra_run(2), *mpirun(mpi, 2), *rank()) == ["2"] * 4
    assert lines(*mpirun(mpi, 2), *hetra_run(1), *SCRIPT, *rank()) == ["1"] * 2
    assert lines(*SLURM_SHELL, *mpirun(mpi, 1), *rank()) == ["1"]


def test_an_image_that_says_rank_0_of_1_inside_a_job_is_refused():
    refusals = lines(*mpirun("mpich", 2), *SCRIPT, *IMAGE, *rank())
    assert [line.partition(",")[0] for line in refusals] == [
        "WORLD_SIZE is 1 but PMI_SIZE is 2"
    ] * 2


@each_mpi
def test_jobs_with_the_same_process_ids_in_containers_on_one_network_do_not_meet(mpi, tmp_path):
    def job(comer):
        before = f"""import time
if (os.getenv("PMI_RANK") or os.getenv("OMPI_COMM_WORLD_RANK")) != "{comer}": os._exit(0)
os.mkdir("{tmp_path}/{comer}")
while len(os.listdir("{tmp_path}")) < 2: time.sleep(0.01)"""
        own_files = ["sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
        command = [*CONTAINER, *own_files, *mpirun(mpi, 2), *rank(before, "timeout=0.3")]
        return shlex.join(map(str, command))

    outcomes = lines("sh", "-c", f"{job(0)} & {job(1)}; wait")
    assert ["reached its timeout" in line for line in outcomes] == [True, True], outcomes


def test_ranks_in_containers_that_hide_their_launcher_meet_through_mpi_or_are_told_why_not():
    job = [*mpirun("mpich", 2), *CONTAINER, *rank()]
    assert lines(*job) == ["2"] * 2
    assert lines("env", "HETRA_TRANSPORT=none", "HETRA_JOB=own", *job) == ["2"] * 2
    assert ["HETRA_JOB" in line for line in lines("env", "HETRA_TRANSPORT=none", *job)] == [
        True
    ] * 2


def test_the_chosen_transport_is_obeyed_under_sruns_pmi2_variables():
    srun = ["env", "PMI_RANK=0", "PMI_SIZE=2", "SLURM_PROCID=0", "SLURM_STEP_NUM_TASKS=2"]
    # With no Slurm behind the variables, Open MPI starts and finds itself alone.
    (outcome,) = lines(*srun, "SLURM_STEP_NUM_NODES=2", "HETRA_TRANSPORT=openmpi", *rank())
    assert "the launcher started 2 ranks, but Open MPI knows of 1" in outcome


def test_ranks_that_torchrun_restarts_form_a_group_in_the_store_that_it_kept(hetra_run):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    script = Path(__file__).parent / "package_helpers" / "restarts.py"
    outcomes = lines(*hetra_run(1), *torchrun, "--nproc-per-node=2", "--max-restarts=1", script)
    assert outcomes == ["attempt 1: sums 3 and 3"] * 2
