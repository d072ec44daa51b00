"""The package as pip installs it, into new environments outside the checkout."""

import functools
import importlib.metadata
import json
import shutil
import sys
import zipfile
from pathlib import Path

import commands
import pytest

import hetra

ROOT = Path(__file__).parents[2]
SYSTEM_PYTHON = "/usr/bin/python3"

# These tests are about where the files go rather than their speed.
QUICKLY = {"CMAKE_ARGS": "-DHETRA_CUDA=OFF -DHETRA_MPI=OFF", "SKBUILD_CMAKE_BUILD_TYPE": "None"}

run = functools.partial(commands.run, **QUICKLY, PYTHONPATH="")


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """What `pip install git+URL` builds before it installs."""
    place = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+file://{repository}", cwd=place)
    (found,) = place.glob(f"hetra-{hetra.__version__}-cp311-abi3-*.whl")
    return found


def test_the_wheel_has_its_types_and_one_copy_of_the_library(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"hetra/py.typed", "hetra/_core.pyi"} <= set(names)
    assert [name for name in names if "libhetra" in name] == ["hetra/lib/libhetra.so.0"]


def test_the_wheel_has_what_the_build_folder_gives_pytorch(wheel, build):
    def entry_points(distribution):
        found = importlib.metadata.PathDistribution(distribution).entry_points
        return {(each.group, each.name, each.value) for each in found if "torch" in each.group}

    archive, package = zipfile.Path(wheel), build / "python"
    assert entry_points(archive / f"hetra-{hetra.__version__}.dist-info") == entry_points(
        package / "hetra.dist-info"
    )
    for folder in "hetra/torch/csrc", "hetra/include/hetra":
        ours, theirs = ({f.name for f in (root / folder).iterdir()} for root in (archive, package))
        assert ours == theirs
    assert (archive / "_hetra_torch_plugin" / "__init__.py").exists()


@pytest.mark.parametrize("python", [sys.executable, SYSTEM_PYTHON], ids=["this", "system"])
def test_the_wheel_runs_on_a_python(python, wheel, tmp_path):
    run(python, "-m", "venv", "--without-pip", "environment", cwd=tmp_path)
    programs = tmp_path / "environment" / "bin"
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    run(*pip, "install", wheel, cwd=tmp_path)
    example = shutil.copy(ROOT / "examples" / "python" / "fused_all_reduce.py", tmp_path)
    output = run(
        programs / "hetra", "run", "-n", "2", "--", programs / "python", example, cwd=tmp_path
    )
    assert sorted(output.splitlines()) == [
        f"[{rank}] rank {rank}: residual {[13.0] * 4}, norm {[0.5] * 4}" for rank in range(2)
    ]
    devices = json.loads(run(programs / "hetra", "info", "--json", cwd=tmp_path))["devices"]
    assert "opencl:0" in [each["device"] for each in devices]
    script = "import hetra.decorators; print(hetra.Device('opencl'), hetra.__file__)"
    assert run(programs / "python", "-c", script, cwd=tmp_path).startswith(f"opencl:0 {tmp_path}")
