"""Finding and loading modules, and the reason for each that is refused."""

import json
import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

HELPERS = Path(__file__).parent / "module_helpers"
INCLUDE = Path(__file__).resolve().parents[2] / "include"


@pytest.fixture(scope="session")
def cc(build):
    def compile_to(output, *words, hetra=(f"-L{build}", "-lhetra")):
        output.parent.mkdir(exist_ok=True)
        common = ["cc", "-D_GNU_SOURCE", "-fPIC", "-pthread", f"-I{INCLUDE}", "-o", output]
        subprocess.run([*common, *words, *hetra, "-ldl"], check=True)
        return output

    return compile_to


@pytest.fixture(scope="session")
def module(cc):
    return lambda output, *flags, **rest: cc(output, "-shared", HELPERS / "least.c", *flags, **rest)


@pytest.fixture(scope="session")
def good(module, tmp_path_factory):
    return module(tmp_path_factory.mktemp("good") / "least.so")


@pytest.fixture(scope="session")
def alone(build, tmp_path_factory):
    """A folder with the library, but not the modules that the project builds beside it."""
    return Path(shutil.copy(build / "libhetra.so.0", tmp_path_factory.mktemp("alone"))).parent


@pytest.fixture(scope="session")
def host(cc, alone, hetra, tmp_path_factory):
    """Runs host.c, and gives its lines and the names of the modules that were loaded."""
    # Not position-independent, so that its idea of a function's address is not the library's.
    flags = ["-no-pie", f"-Wl,-rpath,{alone}"]
    shared = cc(tmp_path_factory.mktemp("host") / "host", HELPERS / "host.c", *flags)

    def run(*words, path="", program=shared, under=(), **env):
        result = hetra(*words, program=program, under=under, env={"HETRA_MODULE_PATH": path, **env})
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines(), result.stderr.split()[1::2]

    run.program = shared
    return run


def test_blanks_around_the_folders_of_the_path_are_ignored(host, good, tmp_path):
    assert host("find", "least", path=f" {tmp_path} : {good.parent}\r")[0] == ["type 1"]


def test_a_program_that_uses_only_the_cpu_loads_nothing(host, good):
    assert host("cpu", "find", "cpu", path=good.parent) == (["type 0", "type 0"], [])


@pytest.mark.parametrize(("words", "line"), [("find least", "type 1"), ("count", "2")])
def test_naming_or_listing_back_ends_loads_the_modules_once(host, good, words, line):
    assert host(*words.split() * 2, path=good.parent) == ([line, line], ["least"])


def test_loading_by_path_is_repeatable_and_searches_for_nothing(host, good, module, tmp_path):
    module(tmp_path / "other.so", '-DNAME="other"')
    (tmp_path / "link").symlink_to(good)
    words = ["cd", good.parent, "load", "least.so", "load", tmp_path / "link", "find", "least"]
    assert host(*words, path=tmp_path) == (["type 1"] * 3, ["least"])


def test_folders_are_searched_in_order_and_the_first_of_a_name_wins(host, good, module, tmp_path):
    shutil.copy(good, tmp_path / "b.so")
    module(tmp_path / "a.so", '-DNAME="first"')
    for ignored in ("notes.txt", ".hidden.so", "b.so.old"):
        (tmp_path / ignored).write_text("not a module")
    missing = tmp_path / "missing"
    path = f":{tmp_path}::{missing}:{good.parent}:{tmp_path}/:{tmp_path}/notes.txt"
    lines, _ = host("cd", good.parent, "list", path=path)
    assert lines == [
        f"{tmp_path}/a.so|1|ok|",
        f"{tmp_path}/b.so|2|ok|",
        f"{missing}|-1|not found|HETRA_MODULE_PATH names it, but it does not exist",
        f"{good}|-1|busy|a back end named least is registered already",
        f"{tmp_path}/notes.txt|-1|system error|HETRA_MODULE_PATH names it, but it cannot be listed "
        "as a folder: Not a directory",
    ]


def test_modules_beside_the_library_are_found_after_a_change_of_directory(
    host, good, cc, build, tmp_path
):
    shutil.copy(build / "libhetra.so.0", tmp_path)
    shutil.copytree(good.parent, tmp_path / "hetra-modules")
    program = cc(tmp_path / "bin" / "host", HELPERS / "host.c")
    under = ["env", "-C", tmp_path]
    lines, _ = host("cd", "/", "list", program=program, under=under, LD_LIBRARY_PATH=".")
    assert lines == [f"{tmp_path}/hetra-modules/least.so|1|ok|"]


def test_racing_threads_all_find_the_one_back_end(host, good):
    for _ in range(30):
        lines, loaded = host("race", "least", "list", path=good.parent)
        assert (lines, loaded) == (["type 1"] * 8 + [f"{good}|1|ok|"], ["least"])


def test_a_modules_constructor_may_ask_for_back_ends(host, module, tmp_path):
    module(tmp_path / "least.so", '-DSPOIL=hetra_backend_is_present("absent")')
    assert host("find", "least", path=tmp_path)[0] == ["type 1"]


def test_a_newer_table_of_the_same_abi_loads(host, module, tmp_path):
    newer = module(tmp_path / "least.so", "-DSPOIL=table.struct_size = sizeof newer")
    assert host("load", newer)[0] == ["type 1"]


def test_a_privileged_program_ignores_the_variables_that_name_files(host, good, tmp_path):
    program = Path(shutil.copy(host.program, tmp_path))
    others = {1} if os.getuid() == 0 else set(os.getgroups()) - {os.getgid()}
    if not others:
        pytest.skip("this user has no second group to make a set-group-ID program with")
    os.chown(program, -1, others.pop())
    program.chmod(0o2700 | 0o010)
    kept = tmp_path / "kept"
    kept.write_text("not a timeline")
    words = "secure", "count", "cpu"
    lines, loaded = host(*words, path=good.parent, program=program, HETRA_TRACE=kept)
    if lines[0] == "0":
        pytest.skip("set-group-ID has no effect here")
    assert (lines, loaded) == (["1", "1", "type 0"], [])
    assert kept.read_text() == "not a timeline"


@pytest.fixture
def assert_refused(host, hetra, good):
    """The listing, the not-found error, a load by path and `hetra info` all give the reason."""

    def check(path, status, *words):
        folders = f"{path.parent}:{good.parent}"
        lines, _ = host("list", "find", "broken", "load", path, path=folders)
        name, device_type, given, reason = lines[0].split("|")
        assert (name, device_type, given) == (str(path), "-1", status)
        assert all(word in reason for word in words), reason
        assert lines[1:] == [
            f"{good}|1|ok|",
            'not found: there is no back end named "broken"; present: cpu, least',
            f"  {path} was refused: {reason}",
            f"{status}: cannot load the module {path}: {reason}",
        ]
        env = {"HETRA_MODULE_PATH": folders}
        assert f"{path}: refused: {reason}\n" in hetra("info", env=env).stdout
        assert json.loads(hetra("info", "--json", env=env).stdout)["modules"][:2] == [
            {"path": str(path), "error": reason},
            {"path": str(good), "backend": "least"},
        ]

    return check


INVALID, INCOMPATIBLE = "invalid argument", "incompatible"


@pytest.mark.parametrize(
    ("flag", "status", "words"),
    [
        ("-DSPOIL=table.abi--", INCOMPATIBLE, ["too old", "ABI 0", "has 1"]),
        ("-DSPOIL=table.abi++", INCOMPATIBLE, ["too new", "ABI 2", "has 1"]),
        ("-DNEEDS=hetra_from_the_future", INCOMPATIBLE, ["too new", "hetra_from_the_future"]),
        ("-DNEEDS=vendor_call", "system error", ["undefined symbol: vendor_call"]),
        ("-DNO_ENTRY", INVALID, ["no entry point", "hetra_backend_module"]),
        ("-DNO_TABLE", INVALID, ["no table"]),
        ("-DSPOIL=table.struct_size = 48", INVALID, ["struct_size is 48"]),
        ("-DSPOIL=table.struct_size = -1", INVALID, ["struct_size"]),
        ("-DSPOIL=table.name = 0", INVALID, ["name"]),
        ("-DSPOIL=table.copy = 0", INVALID, ["lacks copy"]),
        ("-DSPOIL=table.most_urgent_priority = 3", INVALID, ["most_urgent_priority is 3"]),
    ],
)
def test_a_faulty_module_is_refused(assert_refused, module, tmp_path, flag, status, words):
    assert_refused(module(tmp_path / "broken.so", flag), status, *words)


def test_a_missing_dependency_is_named(assert_refused, module, tmp_path):
    vendor = module(tmp_path / "sdk" / "libvendor.so", "-DNO_ENTRY")
    broken = module(tmp_path / "broken.so", "-Wl,--no-as-needed", f"-L{vendor.parent}", "-lvendor")
    assert_refused(broken, "system error", "libvendor.so", "No such file")


def patched(data, offset, new):
    return data[:offset] + new + data[offset + len(new) :]


def without_sections(data):
    return patched(patched(data, 40, bytes(8)), 60, bytes(4))


@pytest.mark.parametrize(
    ("damage", "status", "word"),
    [
        (lambda _: b"", INVALID, "empty"),
        (lambda _: b"INPUT(libfoo.so.1)\n" * 9, INVALID, "not an ELF file"),
        (lambda data: data[:20], INVALID, "truncated: it has 20 bytes"),
        (lambda data: data[:4096], INVALID, "truncated: it has 4096 bytes"),
        (lambda data: without_sections(data)[:4096], INVALID, "truncated: it has 4096 bytes"),
        (lambda data: data[:-1], INVALID, "truncated"),
        (lambda data: data[:2048].ljust(len(data), b"\0"), INVALID, "damaged"),
        (lambda data: patched(data, 32, b"\xff" * 8), INVALID, "truncated"),
        (lambda data: patched(data, 54, b"\x01\x00"), INVALID, "damaged"),
        (lambda data: patched(data, 16, b"\x01\x00"), INVALID, "not a shared object"),
        (lambda data: patched(data, 18, struct.pack("<H", 243)), INCOMPATIBLE, "for 64-bit riscv,"),
        (lambda data: patched(data, 18, struct.pack("<H", 999)), INCOMPATIBLE, "machine 999"),
        (lambda data: patched(data, 4, b"\x01"), INCOMPATIBLE, "for 32-bit"),
        (lambda data: patched(data, 5, b"\x02"), INCOMPATIBLE, "big-endian"),
    ],
)
def test_a_damaged_file_is_refused(assert_refused, good, tmp_path, damage, status, word):
    (tmp_path / "broken.so").write_bytes(damage(good.read_bytes()))
    assert_refused(tmp_path / "broken.so", status, word)


@pytest.mark.parametrize(
    ("make", "status", "word"),
    [
        (os.mkfifo, INVALID, "not a regular file"),
        (os.mkdir, INVALID, "not a regular file"),
        (lambda path: path.symlink_to("nowhere"), "not found", "does not exist"),
    ],
)
def test_what_is_no_file_is_refused(assert_refused, tmp_path, make, status, word):
    make(tmp_path / "broken.so")
    assert_refused(tmp_path / "broken.so", status, word)


def test_no_cut_of_a_module_crashes_the_program(host, good, tmp_path):
    data = without_sections(good.read_bytes())
    cuts = range(0, len(data), 61)
    for cut in cuts:
        (tmp_path / f"{cut:06}.so").write_bytes(data[:cut])
    lines, _ = host("list", path=tmp_path)
    assert len(lines) == len(cuts)
    assert sum("|ok|" in line for line in lines) == 1  # the first that has all of its segments


def test_the_wanted_modules_reason_comes_before_many_others(host, tmp_path):
    for name in [*range(40), "wanted"]:
        (tmp_path / f"{name}.so").touch()
    lines, _ = host("find", "wanted", path=tmp_path)
    assert lines[1] == f"  {tmp_path}/wanted.so was refused: it is empty"


def test_a_repaired_file_loads_and_is_listed_once(host, good, tmp_path):
    path, whole = tmp_path / "least.so", shutil.copy(good, tmp_path / "whole")
    path.write_bytes(good.read_bytes()[:5000])
    lines, _ = host("load", path, "repair", whole, path, "load", path, "list")
    assert "truncated" in lines[0]
    assert lines[1:] == ["type 1", f"{path}|1|ok|"]


def test_a_static_program_refuses_a_module_bound_to_the_shared_library(
    host, cc, good, build, tmp_path
):
    program = cc(tmp_path / "host", HELPERS / "host.c", hetra=[build / "libhetra.a"])
    shutil.copytree(good.parent, tmp_path / "hetra-modules")  # not searched beside a program
    (line,), _ = host("list", path=good.parent, program=program, LD_LIBRARY_PATH=build)
    assert line.startswith(f"{good}|-1|{INCOMPATIBLE}|it is bound to a second copy of libhetra")


@pytest.mark.parametrize("library", ["libhetra.a", "libhetra.so"])
def test_a_linked_back_end_registers_before_main(host, cc, good, build, alone, tmp_path, library):
    sources = [HELPERS / "host.c", HELPERS / "least.c", "-DLINKED", '-DNAME="linked"']
    linking = [build / library, f"-Wl,-rpath,{alone}"]
    program = cc(tmp_path / "host", *sources, hetra=linking)
    assert host("find", "linked", path=good.parent, program=program) == (["type 1"], ["linked"])

    program = cc(tmp_path / "host", *sources, "-DSPOIL=table.free = 0", hetra=linking)
    lines, _ = host("find", "linked", program=program)
    assert lines[1] == f"  {HELPERS}/least.c was refused: the linked back end's table lacks free"
