"""Every CUDA kernel builds, which needs no GPU."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from xentcli.backends import schema
from xentcli.backends.device import nvrtc
from xentcli.backends.device.backend import ROW_STEPS, SUM_BY_KEY
from xentcli.backends.device.geometry import Traffic, deal_rows
from xentcli.backends.device.memory import COPY, ELEMENTWISE
from xentcli.backends.device.program import program, type_members
from xentcli.backends.device.row_kernel import Step, new_call, program_for, row_program
from xentcli.backends.device.top_k import top_k_program
from xentcli.backends.device.totals import PARTS
from xentcli.backends.device.update import update_program
from xentcli.backends.protocol import RowMath, Rows
from xentcli.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from xentcli.errors import XentError

SMALL = program("totals", FLOAT32, PARTS=PARTS)
H100 = SimpleNamespace(max_threads=nvrtc.MAX_THREADS, max_shared_bytes=227 << 10, specialises=True)


@pytest.fixture(autouse=True)
def compiler():
    try:
        return nvrtc.load_nvrtc()
    except XentError as error:
        pytest.skip(str(error))


def call_for(target, dtype, width, writes=False, columns=("value",), real=FLOAT32, from_head=False):
    """The call that a large block of whole rows makes, with made-up addresses."""
    labels = np.zeros(1, np.int64) if target == "sparse" else None
    call = new_call(RowMath(target, width, real), Rows(1 << 20, 1, labels, columns=dict.fromkeys(columns)))
    call.tile_width = call.width = width
    call.steps = (Step.REDUCE | Step.FINISH | (Step.EMIT if writes else 0)).value
    call.steps |= Step.COMPARE.value if target == "reference" else 0
    tiles = {"logits": True, "other": target == "reference", "output": writes}
    arrays = {name: np.zeros(1, dtype) for name, present in tiles.items() if present}
    arrays |= {name: np.zeros(1, schema.COLUMNS[name].dtype.replace("real", real.name)) for name in columns}
    for name, array in (arrays | {"labels": labels}).items():
        for member, value in (
            () if array is None else ((name, 4096), *type_members(type(call), name, array.dtype))
        ):
            setattr(call, member, value)
    call.logits_seats = call.logits_bias = 4096 * from_head
    sizes = (dtype.itemsize * present for present in tiles.values())
    deal_rows(H100, call, real, Traffic(*sizes, rereads=writes or target == "reference"))
    return call


def resources(compiler, build, target):
    """The registers that a build takes, and the bytes that it keeps in local memory."""
    # From its own cache NVRTC would give no report.
    uncached = ["--no-cache"] if compiler.getVersion() >= (12, 9) else []
    image, log = nvrtc.compile_program(build, target, "--ptxas-options=--verbose", *uncached)
    assert image.startswith(b"\x7fELF")
    local = re.findall(r"(\d+) bytes (?:stack frame|spill)", log)
    return int(re.search(r"Used (\d+) registers", log)[1]), max(map(int, local))


@pytest.mark.parametrize("real", [FLOAT32, FLOAT64], ids=str)
def test_the_general_row_kernel_builds_and_takes_the_argument_that_the_host_packs(compiler, real):
    unoptimised = ["--Ofast-compile=max"] if compiler.getVersion() >= (12, 9) else []
    ptx = nvrtc.compile_program(row_program(real), "compute_80", *unoptimised).image.decode()
    assert f"rows_param_0[{len(bytes(row_program(real).new_call()))}]" in ptx
    assert nvrtc.compile_program(row_program(real), "sm_90", *unoptimised).image.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("job", "target"),
    [
        (("none", BFLOAT16, 10, True, ()), "sm_75"),
        (("none", FLOAT32, 131_072, True, ()), "sm_90"),
        (("sparse", BFLOAT16, 50_257), "sm_80"),
        (("sparse", FLOAT16, 1000, True), "sm_90"),
        (("sparse", FLOAT32, 32_064, True, ("value",), FLOAT32, True), "sm_90"),
        (("reference", BFLOAT16, 50_257), "sm_90"),
    ],
    ids=str,
)
def test_hot_builds_leave_registers_for_two_full_groups(compiler, job, target):
    registers, local_bytes = resources(compiler, program_for(H100, call_for(*job), FLOAT32), target)
    assert 2 * nvrtc.MAX_THREADS * registers <= 1 << 16
    assert local_bytes == 0


@pytest.mark.parametrize(
    "build",
    [
        COPY,
        ELEMENTWISE,
        SUM_BY_KEY,
        ROW_STEPS,
        program("gather"),
        program("scatter"),
        top_k_program(FLOAT32),
        top_k_program(FLOAT32, by_insertion=True),
        update_program(FLOAT32, integers=True),
        update_program(FLOAT64),
        *(update_program(FLOAT32, hot_type) for hot_type in ("", "float16", "bfloat16", "float32")),
    ],
    ids=lambda build: build.kernel,
)
def test_the_small_kernels_build_and_stay_in_registers(compiler, build):
    assert resources(compiler, build, "sm_90")[1] == 0


def test_a_column_that_is_not_asked_for_is_not_built():
    def machine_code(*columns):
        build = program_for(H100, call_for("sparse", FLOAT32, 1000, columns=columns), FLOAT32)
        return nvrtc.compile_program(build, "compute_80").image.decode()

    plain, with_sums = machine_code("value"), machine_code("value", "brier")
    assert plain.count("ex2.approx") < with_sums.count("ex2.approx")
    assert plain.count("shfl.sync") < with_sums.count("shfl.sync")


def test_widths_of_one_kind_share_a_hot_build():
    calls = (call_for("sparse", BFLOAT16, width) for width in (50_257, 50_259, 151_937))
    assert len({program_for(H100, call, FLOAT32) for call in calls}) == 1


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
