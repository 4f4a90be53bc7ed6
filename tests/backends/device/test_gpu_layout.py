"""The paths that only a GPU takes, run on the SYCL CPU device: shuffles, full groups, hot variants."""

import pytest
from backends.device.blocks import assert_close, assert_same_bits, random_block, run

from xentcli.backends.device.backend import DeviceBackend
from xentcli.backends.device.variants import HOT_VALUES
from xentcli.dtypes import BFLOAT16, FLOAT16, FLOAT32

# One lane to a row, part of a warp, a warp, several, a full group, too wide to stage, two launches.
WIDTHS = [1, 10, 33, 255, 1000, 1025, 4099, 50257, 131072, 262147]
SHAPES = [(3 if width > 1025 else 131, width, 1) for width in WIDTHS] + [
    (3, 5, 70),
    (2, 1000, 33),
    (1, 8200, 2),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_loss_agrees_with_numpy(gpu_layout, reference, shape):
    block = random_block("loss", shape, BFLOAT16)
    assert_close(run(gpu_layout, block), run(reference, block))


@pytest.mark.parametrize(("op", "dtype"), [("softmax", BFLOAT16), ("loss", FLOAT16), ("compare", FLOAT32)])
def test_hot_variants_give_the_bits_of_general_ones(new_sycl_device, op, dtype):
    block = random_block(op, (HOT_VALUES // 1000, 1031, 1), dtype, temperature=0.7)
    hot, general = (DeviceBackend(new_sycl_device(specialises=choice)) for choice in (True, False))
    assert_same_bits(run(hot, block), run(general, block))
