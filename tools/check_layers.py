"""Checks the layering of docs/architecture.md on the symbols of the library's object files."""

import re
import subprocess
import sys
from pathlib import Path

# Each may use those before it.
CORE = [
    "base/os", "base/util", "base/trace", "kernel", "runtime", "memory", "tensor", "ops",
    "authoring", "future", "comm/wire", "comm/shm", "comm/net", "comm/sync", "comm/p2p",
    "comm/group", "comm/bootstrap", "comm/cpu", "comm/device", "comm", "graph", "init",
]  # fmt: skip

# The registry calls up to these on first use; see src/init.c.
UPCALLS = {"hetra_builtin_backend"}

# What the compiler emits by itself, and the parts of the C library that never enter the kernel.
ANYWHERE = re.compile(
    r"mem(cpy|move|set|cmp|chr)|str(n?len|n?cmp|r?chr|c?spn|str)|bcmp|v?snprintf|qsort"
    r"|__(\w+_chk|stack_chk_\w+|assert_fail|cpu_\w+|popcount\w+|aarch64_\w+)|_GLOBAL_OFFSET_TABLE_"
)


def symbols(path: Path, *options: str) -> set[str]:
    listing = subprocess.check_output(["nm", "--portability", *options, str(path)], text=True)
    return {line.split()[0].split("@")[0] for line in listing.splitlines()}


def layer_of(source: Path) -> str:
    if source.parts[0] == "backends":
        return "cpu"
    return "/".join(source.parts[1:-1]) or source.stem


def may_use(user: str, owner: str, symbol: str, public: set[str]) -> bool:
    if user == owner or (owner == "init" and symbol in UPCALLS):
        return True
    if user == "cpu":
        return owner.startswith(("base/", "kernel")) or symbol in public
    if owner == "cpu":
        return user == "init"
    return CORE.index(owner) < CORE.index(user)


def violations(sources: Path, objects: Path, public: set[str]) -> list[str]:
    # A build folder keeps the objects of files that have since moved.
    names = {path: path.relative_to(objects).with_suffix("") for path in objects.rglob("*.o")}
    layers = {path: layer_of(name) for path, name in names.items() if (sources / name).exists()}
    if not layers:
        return [f"there are no object files under {objects}"]
    if strays := sorted(set(layers.values()) - {"cpu", *CORE}):
        return [f"{layer} is not among the layers" for layer in strays]
    owners = {
        symbol: layer
        for path, layer in layers.items()
        for symbol in symbols(path, "--defined-only", "--extern-only")
    }
    found = []
    for path, layer in sorted(layers.items()):
        name = names[path]
        for symbol in sorted(symbols(path, "--undefined-only")):
            owner = owners.get(symbol)
            if owner is None and not layer.startswith("base/") and not ANYWHERE.fullmatch(symbol):
                found.append(f"{name} calls {symbol}, but only base talks to the system")
            elif owner is not None and not may_use(layer, owner, symbol, public):
                found.append(f"{name} uses {symbol}, but {layer} may not use {owner}")
    return found


def main(build: Path) -> int:
    library = build / "libhetra.so"
    public = symbols(library, "--dynamic", "--defined-only")
    public = {name for name in public if not re.fullmatch(r"HETRA_[\d.]+", name)}  # version nodes
    found = violations(
        Path(__file__).parents[1], build / "CMakeFiles" / "hetra_objects.dir", public
    )
    found += [f"{name} is exported" for name in sorted(public) if not name.startswith("hetra_")]
    dynamic = subprocess.check_output(["readelf", "--dynamic", str(library)], text=True)
    for needed in re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic):
        if not re.match(r"lib(c|pthread|dl)\.so|ld-linux", needed):
            found.append(f"the library links {needed}, which is not the C library")
    print("\n".join(f"layers: {line}" for line in found) or "layers: clean")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
