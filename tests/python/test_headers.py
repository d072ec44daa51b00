"""What the public headers promise at compile time."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

INCLUDE = Path(__file__).parents[2] / "include"
each_language = pytest.mark.parametrize("language", ["c", "c++"])


def compile_text(text, language, *flags):
    command = ["cc", "-x", language, "-fsyntax-only", "-Wall", "-Werror", f"-I{INCLUDE}", *flags]
    return subprocess.run([*command, "-"], input=text, capture_output=True, text=True, check=False)


@each_language
def test_the_scope_macros_compile(language):
    kinds = ["AUTOCAST_GUARD", "CASTS", "INPUT_GUARD"]
    body = "".join(f"HETRA_SCOPED_{kind}({kind.lower()});" for kind in kinds)
    text = f"#include <hetra/hetra.h>\nvoid f(void) {{ {body} }}"
    result = compile_text(text, language, "-Wextra")
    assert result.returncode == 0, result.stderr


LAYOUTS = {
    ("hetra_dlpack_dtype", "DLDataType"): "code bits lanes",
    ("hetra_dlpack_tensor", "DLTensor"): "data device_type=device.device_type "
    "device_id=device.device_id ndim dtype shape strides byte_offset",
    ("hetra_dlpack_legacy", "DLManagedTensor"): "dl_tensor manager_ctx deleter",
    ("hetra_dlpack_versioned", "DLManagedTensorVersioned"): "major=version.major "
    "minor=version.minor manager_ctx deleter flags dl_tensor",
}


@each_language
@pytest.mark.parametrize("order", [1, -1], ids=["hetra-first", "dlpack-first"])
def test_the_layouts_match_and_coexist_with_pytorchs_dlpack_header(language, order):
    headers = ["hetra/hetra.h", "ATen/dlpack.h"][::order]
    lines = [f"#include <{header}>" for header in (*headers, "assert.h")]
    for (ours, other), fields in LAYOUTS.items():
        lines.append(f'static_assert(sizeof({ours}) == sizeof({other}), "{ours}");')
        for field in fields.split():
            names = field.split("=")
            same = f"offsetof({ours}, {names[0]}) == offsetof({other}, {names[-1]})"
            lines.append(f'static_assert({same}, "{field}");')
    lines.append("""
        static_assert(HETRA_DLPACK_READ_ONLY == DLPACK_FLAG_BITMASK_READ_ONLY, "flag");
        bool f(DLManagedTensorVersioned *a, DLManagedTensor *b, hetra_tensor *t) {
          return hetra_tensor_from_dlpack(a, &t) || hetra_tensor_to_legacy_dlpack(t, NULL, &b);
        }""")
    # A wheel has its headers in the package, and conda has them in the prefix.
    roots = [Path(importlib.util.find_spec("torch").origin).parent, sys.prefix]
    result = compile_text("\n".join(lines), language, *(f"-idirafter{r}/include" for r in roots))
    assert result.returncode == 0, result.stderr
