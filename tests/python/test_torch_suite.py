"""PyTorch's own tests of a back end, from the installed package, with their profiler assertions."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SUITE = Path(__file__).parent / "torch_helpers" / "pytorch_suite.py"
WAYS = {"named": ("hetra", {}), "replacing gloo": ("gloo", {"HETRA_REPLACE": "gloo"})}


def run_suite(folder, backend, variables, tests=()):
    report = folder / "report.json"
    result = subprocess.run(
        [sys.executable, SUITE, backend, report, *tests],
        env={**os.environ, **variables},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=1500,
        check=False,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(report.read_text())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The suite mostly sleeps, so the two ways run side by side."""
    with ThreadPoolExecutor() as pool:
        runs = {
            way: pool.submit(run_suite, tmp_path_factory.mktemp("suite"), *WAYS[way])
            for way in WAYS
        }
    return {way: run.result() for way, run in runs.items()}


@pytest.mark.parametrize("way", WAYS)
def test_every_cpu_test_that_gloo_passes_is_passed(way, outcomes, tmp_path):
    failed = {name: why for name, why in outcomes[way].items() if why not in ("passed", "skipped")}
    if way == "named":  # torch.distributed lets only a back end called gloo make this call
        failed = {name: why for name, why in failed.items() if "only implemented for" not in why}
    with_gloo = run_suite(tmp_path, "gloo", {}, failed) if failed else {}
    assert not {name: why for name, why in failed.items() if with_gloo[name] == "passed"}
    assert list(outcomes[way].values()).count("passed") > 105


def test_both_ways_skip_the_same_tests(outcomes):
    named, replacing = ({n for n, why in outcomes[way].items() if why == "skipped"} for way in WAYS)
    assert named == replacing
