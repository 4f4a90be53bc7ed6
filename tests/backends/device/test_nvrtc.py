"""Every CUDA kernel builds, which needs no GPU."""

import re

import pytest

from xentcli.backends.device import nvrtc
from xentcli.backends.device.call import Call, pack
from xentcli.backends.device.variants import Variant, all_variants
from xentcli.dtypes import FLOAT32, FLOAT64
from xentcli.errors import XentError

SMALL = Variant("totals", FLOAT32)


@pytest.fixture(autouse=True)
def compiler():
    try:
        return nvrtc.load_nvrtc()
    except XentError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("variant", all_variants(), ids=lambda variant: variant.name)
def test_builds_and_float32_stays_in_registers(compiler, variant, target):
    # From its own cache NVRTC would give no report.
    uncached = ["--no-cache"] if compiler.getVersion() >= (12, 9) else []
    image, log = nvrtc.compile_variant(variant, target, "--ptxas-options=--verbose", *uncached)
    assert image.startswith(b"\x7fELF")
    assert f"entry function '{variant.kernel}' for '{target}'" in log
    if variant.real == FLOAT32:
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log


@pytest.mark.parametrize("real", [FLOAT32, FLOAT64], ids=str)
def test_the_kernel_argument_is_as_long_as_the_host_packs_it(real):
    ptx = nvrtc.compile_variant(Variant("totals", real), "compute_80").image.decode()
    assert f"totals_param_0[{len(pack(Call(), real))}]" in ptx


def test_a_gpu_newer_than_the_compiler_gets_ptx(compiler):
    assert nvrtc.target_for(90) == "sm_90"
    assert nvrtc.target_for(990) == f"compute_{max(compiler.getSupportedArchs())}"


def test_a_gpu_older_than_the_compiler_is_refused():
    with pytest.raises(XentError, match=r"capability 3\.0.*cuda12"):
        nvrtc.target_for(30)


def test_builds_are_cached_and_a_damaged_one_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    image = nvrtc.cached_image(SMALL, "sm_90")
    [path] = (tmp_path / "xentcli").iterdir()
    stored, written = path.read_bytes(), path.stat().st_ino
    assert nvrtc.cached_image(SMALL, "sm_90") == image
    assert path.stat().st_ino == written
    path.write_bytes(stored[:-100])
    assert nvrtc.cached_image(SMALL, "sm_90") == image
    assert path.read_bytes() == stored


def test_an_unwritable_cache_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert nvrtc.cached_image(SMALL, "sm_90").startswith(b"\x7fELF")
