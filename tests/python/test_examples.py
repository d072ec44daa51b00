"""The smallest example, from the build folder and against an installed library."""

import math
import os
import subprocess
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "fused_all_reduce.c"


def expected_line(ranks):
    h = [ranks * x + residual for x, residual in zip([1, 2, 3, 4], [1, 0, -1, 0], strict=True)]
    rms = math.sqrt(sum(value * value for value in h) / len(h) + 1e-6)
    return "y = " + " ".join(f"{value / rms:.4f}" for value in h)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_rank_of_the_example_prints_the_normalised_sum(hetra, build, ranks):
    result = hetra("run", "-n", ranks, "--", build / "fused-all-reduce")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(expected_line(ranks)) == ranks


@pytest.mark.parametrize("linking", [[], ["--static"]], ids=["shared", "static"])
def test_the_example_builds_through_pkg_config(hetra, build, tmp_path, linking):
    subprocess.run(["cmake", "--install", build, "--prefix", tmp_path], check=True)
    (package,) = tmp_path.rglob("hetra.pc")
    environment = {**os.environ, "PKG_CONFIG_PATH": str(package.parent)}
    query = ["pkg-config", "--cflags", "--libs", *linking, "hetra"]
    flags = subprocess.check_output(query, env=environment, text=True).split()
    program = tmp_path / "example"
    rpath = f"-Wl,-rpath,{package.parents[1]}"
    subprocess.run(["cc", EXAMPLE, "-o", program, *linking, *flags, rpath], check=True)
    result = hetra("run", "-n", 2, "--", program, program=tmp_path / "bin" / "hetra")
    assert result.stdout.count(expected_line(2)) == 2, result.stderr


def test_the_custom_operation_casts_its_weight_and_writes_every_other_column(hetra, build):
    result = hetra(program=build / "custom-operation")
    assert result.returncode == 0, result.stderr
    assert result.stdout == "10 0 30 0\n20 0 40 0\n"
