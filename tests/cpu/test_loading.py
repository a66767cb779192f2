"""The kernels' library: how it registers, what it says when it cannot, and its huge pages."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import serialize_executable

import lrnjax
from lrnjax import _cpu
from lrnjax._core.op import Missing
from lrnjax._cpu import loader
from tests import oracle
from tests.support import run_python

# A handler that was built for an FFI version that no jaxlib has.
FROM_ANOTHER_VERSION = """
#include <cstddef>
#include "xla/ffi/api/c_api.h"
extern "C" XLA_FFI_Error* LrnjaxCall(XLA_FFI_CallFrame* frame) {
  auto* extension = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
  extension->metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 99, 0};
  return nullptr;
}
"""


def make_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("Name: lrnjax\n")


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ([], "the install found none, or the build failed"),
        (["here/_cpu/liblrnjax_native.so"], "does not load"),
        (["here/_cpu/CMakeLists.txt"], "has no compiled kernels. Build them"),
        (
            [
                "here/_cpu/CMakeLists.txt",
                "site/lrnjax/_cpu/liblrnjax_native.so",
                "site/lrnjax-0.1.0.dist-info/METADATA",
            ],
            "in place of the installed copy",
        ),
    ],
)
def test_a_missing_library_names_its_cause(tmp_path, monkeypatch, files, reason):
    make_files(tmp_path, *files)
    with monkeypatch.context() as patch:
        patch.setattr("sys.path", [str(tmp_path / "site")])
        result = loader.load([tmp_path / "here/_cpu"])
    assert isinstance(result, Missing) and reason in result


def test_windows_is_not_advised_to_install_a_compiler(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "win32")
        result = loader.load([tmp_path])
    assert isinstance(result, Missing) and "does not support Windows" in result
    assert "compiler" not in result and "reinstall" not in result


def test_a_jaxlib_without_its_private_module_is_named(needs_native, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("jaxlib._jax")
        patch.setitem(sys.modules, "jaxlib._jax", None)
        result = loader.load(_cpu.__path__)
    assert isinstance(result, Missing) and "jaxlib._jax" in result


@pytest.mark.slow
def test_a_jaxlib_that_refuses_the_library_leads_to_xla(needs_native, tmp_path):
    compiler = shutil.which(os.environ.get("CXX", "c++")) or pytest.skip("there is no compiler")
    library = tmp_path / "other.so"
    command = [compiler, "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", "-xc++", "-", "-o"]
    subprocess.run([*command, library], input=FROM_ANOTHER_VERSION, text=True, check=True)
    code = """if True:
        import ctypes, logging, sys, unittest.mock, jax
        logging.basicConfig(stream=sys.stdout)
        with unittest.mock.patch("ctypes.CDLL", return_value=ctypes.CDLL(sys.argv[1])):
            import lrnjax
        print(lrnjax.local_response_norm([3.0], 1, alpha=1, beta=0.5, k=16))
    """
    warning, value = run_python(code, library, JAX_PLATFORMS="cpu").splitlines()
    assert "runs xla" in warning and "refuses its library" in warning and value == "[0.6]"


@pytest.mark.slow
def test_a_saved_executable_runs_after_a_bare_import(needs_native, tmp_path):
    x = jax.device_put(oracle.random((4, 16)), jax.devices("cpu")[0])
    program = jax.jit(lambda x: lrnjax.local_response_norm(x, alpha=3.0, implementation="native"))
    saved = serialize_executable.serialize(program.lower(x).compile())
    (tmp_path / "saved").write_bytes(pickle.dumps((saved, jax.device_get(x))))
    code = """if True:
        import pathlib, pickle, sys, lrnjax
        from jax.experimental.serialize_executable import deserialize_and_load
        path = pathlib.Path(sys.argv[1])
        saved, x = pickle.loads(path.read_bytes())
        path.write_bytes(pickle.dumps(deserialize_and_load(*saved)(x)))
    """
    run_python(code, tmp_path / "saved", JAX_PLATFORMS="cpu")
    oracle.assert_close(pickle.loads((tmp_path / "saved").read_bytes()), oracle.lrn(x, alpha=3.0))


def test_an_entry_from_a_later_lrnjax_is_named(needs_native):
    x = jax.device_put(jnp.ones(4), jax.devices("cpu")[0])
    with pytest.raises(Exception, match="no kernel named later_forward; upgrade"):
        jax.block_until_ready(_cpu.call("later_forward", [x], x))


# Prints whether a large result lies in memory that asked for huge pages.
HUGE_PAGES = r"""
import pathlib, re, numpy, lrnjax
y = lrnjax.l2_normalize(numpy.ones((2**15, 300), "float32"), implementation="native")
inside = y.block_until_ready().unsafe_buffer_pointer() + y.nbytes // 2
smaps = pathlib.Path("/proc/self/smaps").read_text()
maps = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", smaps)
print(["hg" in flags for a, b, flags in maps if int(a, 16) <= inside < int(b, 16)])
"""

if Path("/sys/kernel/mm/transparent_hugepage").exists():

    @pytest.mark.slow
    def test_large_results_ask_for_huge_pages_unless_that_is_switched_off(on_cpu, capsys):
        exec(HUGE_PAGES, {})
        assert capsys.readouterr().out == "[True]\n"
        assert run_python(HUGE_PAGES, LRNJAX_HUGE_PAGES="0", JAX_PLATFORMS="cpu") == "[False]\n"
