"""Compares the library's ABI with the recorded one, or records it.

abidiff reads types from debug information, which a release build lacks, and which would describe
the insides of each handle too. So it is given a stub library: the library's own soname, symbols and
versions, as empty functions with the headers' prototypes. Every public type and constant is
reachable from one of the stub's variables, whether or not a function mentions it.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
PORTABLE = ["--no-architecture", "--no-corpus-path", "--no-comp-dir-path", "--no-show-locs"]
PORTABLE += ["--no-elf-needed", "--no-parameter-names", "--no-write-default-sizes"]
PORTABLE += ["--type-id-style", "hash"]
# What abidiff does not need makes up a third of the text.
NEEDLESS = r"(?m)^ +| (visibility='default'|binding='global'|access='public'|mangled-name='\w+')"
ABIDIFF_FAILED = 0b11  # the bits of its status that mean an error rather than a difference

BROKEN = """\
abi: this breaks programs that were built for the recorded ABI. If users gain by it, put the upgrade
step in CHANGELOG.md and run `make record-abi BREAKING=1`. Otherwise undo it.
"""
UNRECORDED = """\
abi: this is compatible, but not recorded. If the version in hetra/version.h has been released,
raise HETRA_VERSION_MINOR. Then run `make record-abi` and commit cmake/hetra.abi.
"""


def run(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.check_output(command, cwd=cwd, text=True)


def exports(library: Path) -> dict[str, str]:
    """Each symbol's version."""
    listing = run("nm", "--dynamic", "--defined-only", library)
    symbols = re.findall(r" [^A] ([^@\s]+)@*(.*)", listing)
    if unversioned := [name for name, version in symbols if not version]:
        sys.exit(f"abi: these have no version: {', '.join(unversioned)}")
    return dict(symbols)


def define_functions(names: set[str], prototypes: str) -> list[str]:
    found = {name: text for text, name in re.findall(r"\*/ extern (.*?(\w+) \(.*);", prototypes)}
    if private := sorted(names - found.keys()):
        sys.exit(f"abi: these are exported, but no public header has them: {', '.join(private)}")
    return [f"{found[name]} {{ __builtin_trap(); }}" for name in sorted(names)]


def define_variables(headers: str) -> list[str]:
    types = re.findall(r"\b(?:struct|union|enum) hetra_\w+(?= *{)", headers)
    types += re.findall(r"typedef [^;{]*?\(\*(hetra_\w+)\)", headers)
    constants = re.findall(r"#define (HETRA_(?!VERSION_)\w+) (?:\(?-?\d|U?INT\d+_)", headers)
    for body in re.findall(r"\benum *{(.*?)}", headers, re.DOTALL):
        constants += re.findall(r"(?:^|,)\s*(HETRA_\w+)", body)
    values = ", ".join(f"value_of_{name} = (long long){name}" for name in sorted(constants))
    variables = [f"{name} *type_{name.split()[-1]};" for name in sorted(types)]
    return [*variables, f"enum constants {{ {values} }} constants;"]


def describe(library: Path, include: Path, folder: Path) -> tuple[str, str]:
    """abidw's description of the stub, and the version node of the headers' release."""
    lines = [f"#include <hetra/{path.name}>" for path in sorted(include.glob("hetra/*.h"))]
    source = folder / "hetra.c"
    source.write_text("\n".join(lines))
    gcc = ["gcc", f"-I{include}", source.name]
    run(*gcc, "-fsyntax-only", "-aux-info", "prototypes", cwd=folder)
    headers = run(*gcc, "-E", "-dD", "-P", cwd=folder)

    versions = exports(library)
    lines += define_functions(set(versions), (folder / "prototypes").read_text())
    source.write_text("\n".join(lines + define_variables(headers)))
    with (folder / "versions").open("w") as script:
        for node in sorted(set(versions.values())):
            names = "".join(f"{name}; " for name in versions if versions[name] == node)
            print(f"{node} {{ {names}}};", file=script)
    (soname,) = re.findall(r"\(SONAME\).*\[(.+)\]", run("readelf", "--dynamic", library))
    linking = f"-Wl,-soname,{soname},--version-script,versions"
    run(*gcc, "-g", "-shared", "-fPIC", "-nostdlib", linking, "-o", "stub", cwd=folder)
    release = re.findall(r"#define HETRA_VERSION_M(?:AJ|IN)OR (\d+)", headers)
    description = run("abidw", *PORTABLE, folder / "stub")
    return re.sub(NEEDLESS, "", description), "HETRA_" + ".".join(release)


def forget_growth(now: ElementTree.Element, recorded: ElementTree.Element) -> None:
    """Cuts each size-prefixed struct back to its recorded size.

    abidiff's own suppression for fields at the end would also pass a struct's other changes. A
    field in what was padding stays, and so fails: old programs leave garbage there.
    """
    sizes = {
        struct.get("name"): int(struct.attrib["size-in-bits"])
        for struct in recorded.iter("class-decl")
        if struct.find("data-member[1]/var-decl[@name='struct_size']") is not None
    }
    for struct in now.iter("class-decl"):
        size = sizes.get(struct.get("name"))
        if size and int(struct.get("size-in-bits", 0)) > size:
            struct.set("size-in-bits", str(size))
            for field in struct.findall("data-member"):
                if int(field.attrib["layout-offset-in-bits"]) >= size:
                    struct.remove(field)


def misplaced(now: ElementTree.Element, recorded: ElementTree.Element, node: str) -> list[str]:
    """The new functions that are not in this release's version node."""
    functions = "elf-function-symbols/elf-symbol"
    known = {symbol.get("name") for symbol in recorded.findall(functions)}
    return [
        f"abi: {symbol.get('name')} is new, so cmake/hetra.map must name it in {node}\n"
        for symbol in now.findall(functions)
        if symbol.get("name") not in known and symbol.get("version") != node
    ]


def abidiff(record: Path, now: ElementTree.Element, option: str) -> str:
    """Its report, or nothing if it sees no difference."""
    with tempfile.NamedTemporaryFile("w", suffix=".abi") as file:
        # abidiff knows the format by its first bytes, quotes included.
        print(
            ElementTree.tostring(now, encoding="unicode").replace('"', "'"), file=file, flush=True
        )
        command = ["abidiff", "--no-default-suppression", option, str(record), file.name]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode & ABIDIFF_FAILED:
        sys.exit(f"abi: abidiff cannot compare with {record}\n{result.stdout}{result.stderr}")
    return result.stdout if result.returncode else ""


def compare(description: str, node: str, record: Path) -> tuple[str, str]:
    """The changes that break programs, and all changes."""
    now, recorded = ElementTree.fromstring(description), ElementTree.parse(record).getroot()
    changes = abidiff(record, now, "--harmless")
    forget_growth(now, recorded)
    breaks = abidiff(record, now, "--no-added-syms")
    return (breaks + BROKEN if breaks else "") + "".join(misplaced(now, recorded, node)), changes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verb", choices=["check", "record"])
    parser.add_argument("library", type=Path)
    parser.add_argument("--include", type=Path, default=ROOT / "include")
    parser.add_argument("--record", type=Path, default=ROOT / "cmake" / "hetra.abi")
    parser.add_argument("--breaking", action="store_true", help="record even a break")
    arguments = parser.parse_args()
    recording = arguments.verb == "record"
    with tempfile.TemporaryDirectory() as folder:
        description, node = describe(arguments.library, arguments.include.resolve(), Path(folder))

    if not (recording and arguments.breaking):
        forbidden, changes = compare(description, node, arguments.record)
        if forbidden or (changes and not recording):
            print(forbidden or changes + UNRECORDED, end="")
            return 1
    if recording:
        arguments.record.write_text(description)
    print(f"abi: {arguments.record.name} describes {arguments.library.name}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
