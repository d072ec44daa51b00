"""Fixtures shared by the Python tests."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def build() -> Path:
    """The build folder under test: HETRA_BUILD, or build/ in the repository."""
    return Path(os.environ.get("HETRA_BUILD") or ROOT / "build").resolve()
