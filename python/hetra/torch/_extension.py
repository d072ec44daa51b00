"""Loads the extension, which has the back end and the operators."""

import importlib.util
from importlib.machinery import ExtensionFileLoader
from typing import Any

from hetra.build_torch import find_or_build


def _load() -> Any:
    loader = ExtensionFileLoader("hetra.torch._native", str(find_or_build()))
    specification = importlib.util.spec_from_loader(loader.name, loader)
    assert specification is not None
    module = importlib.util.module_from_spec(specification)
    loader.exec_module(module)
    return module


native = _load()
