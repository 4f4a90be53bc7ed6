"""The paths that only a GPU takes, on CUDA and on the SYCL CPU device: shuffles, full groups, hot builds."""

import pytest
from backends.device.blocks import assert_close, assert_same_bits, random_block, run

from xentcli.backends import open_backend
from xentcli.backends.device.backend import DeviceBackend
from xentcli.backends.device.row_kernel import HOT_VALUES
from xentcli.dtypes import BFLOAT16, FLOAT16, FLOAT32

# One lane to a row, part of a warp, several warps, a full group with a row too wide to stage; strided rows.
# Each is large enough for a hot build, since a general one with shuffles is slow to make on a processor.
WIDTHS = [10, 255, 12001, 131075]
SHAPES = [*((HOT_VALUES // width + 2, width, 1) for width in WIDTHS), (8, 1000, 33)]
# Each of the two rows of the last is staged in part.
CASES = [*(("loss", shape, BFLOAT16) for shape in SHAPES), ("compare", (9, 32003, 1), FLOAT32)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_cuda_agrees_with_numpy(gpu, reference, case):
    block = random_block(*case)
    assert_close(run(gpu, block), run(reference, block))


@pytest.mark.parametrize("case", [CASES[2], CASES[4]], ids=["several warps", "strided"])
def test_sub_groups_agree_with_numpy(gpu_layout, reference, case):
    block = random_block(*case)
    assert_close(run(gpu_layout, block), run(reference, block))


@pytest.fixture(scope="module")
def hot_and_general(new_sycl_device):
    return DeviceBackend(new_sycl_device(specialises=True)), open_backend("sycl", 0)


@pytest.mark.parametrize(
    ("op", "dtype", "width"), [("softmax", BFLOAT16, 1032), ("loss", FLOAT16, 1031), ("compare", FLOAT32, 10)]
)
def test_hot_builds_give_the_bits_of_general_ones(hot_and_general, op, dtype, width):
    block = random_block(op, (HOT_VALUES // width + 1, width, 1), dtype, temperature=0.7)
    assert_same_bits(*(run(backend, block) for backend in hot_and_general))
