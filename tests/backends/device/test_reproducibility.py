"""A row's bits depend neither on its address nor on its block."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from backends.device.blocks import Results, assert_close, assert_same_bits, random_block, run

from xentcli.backends.device import geometry
from xentcli.backends.protocol import Totals
from xentcli.dtypes import BFLOAT16, FLOAT32, FLOAT64

OPS = ["softmax", "loss", "compare"]


def joined(parts: list[Results]) -> Results:
    arrays = (
        None if column[0] is None else np.concatenate(column) for column in list(zip(*parts, strict=True))[:3]
    )
    return Results(*arrays, Totals(*np.sum([part.totals for part in parts], axis=0)))


@pytest.mark.parametrize("width", [11, 77, 1031, 50257])
@pytest.mark.parametrize(
    ("op", "dtype"),
    [*((op, dtype) for op in OPS for dtype in (BFLOAT16, FLOAT32)), ("softmax", FLOAT64)],
    ids=str,
)
def test_rows_alone_and_together(device_backend, op, dtype, width):
    """Alone a row is aligned; in a block of odd width the rows start at every offset."""
    block = random_block(op, (9, width, 1), dtype)
    alone = [run(device_backend, block.part(np.s_[row : row + 1])) for row in range(9)]
    assert_same_bits(joined(alone), run(device_backend, block))


@pytest.mark.parametrize("op", OPS)
def test_a_strided_row_in_a_block_one_wide(device_backend, op):
    block = random_block(op, (1, 300, 40))
    together = run(device_backend, block)
    alone = joined([run(device_backend, block.part(np.s_[:], np.s_[i : i + 1])) for i in range(40)])
    assert_same_bits(alone._replace(output=None if op == "compare" else alone.output.T.copy()), together)


@pytest.mark.parametrize("op", OPS)
def test_one_tile_and_a_fused_call(device_backend, op):
    block = random_block(op, (7, 1031, 1), softcap=0 if op == "compare" else 8.0)
    assert_same_bits(run(device_backend, block, tile_width=1031), run(device_backend, block))


def test_many_threads_share_a_device(device_backend):
    blocks = [random_block("loss", (20 + index, 500, 1)) for index in range(24)]
    expected = [run(device_backend, block, tile_width=100) for block in blocks]
    with ThreadPoolExecutor(12) as pool:
        results = pool.map(lambda block: run(device_backend, block, tile_width=100), blocks)
        for actual, wanted in zip(results, expected, strict=True):
            assert_same_bits(actual, wanted)


@pytest.mark.parametrize(("classes", "tile_width"), [(300_000, 0), (2000, 1)])
def test_rounding_does_not_compound_along_an_ascending_row(device_backend, reference, classes, tile_width):
    block = random_block("loss", (1, classes, 1))
    block.logits[0, :, 0], block.labels[0] = np.linspace(0, 0.01, classes), 0
    assert_close(run(device_backend, block, tile_width), run(reference, block))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_a_row_staged_in_part_and_whole(device_backend, monkeypatch, op, dtype):
    block = random_block(op, (9, 40_001, 1), dtype)
    expected = run(device_backend, block)
    # The device's own limit stays, since a kernel that is built meanwhile would keep a lower one.
    stage = geometry._stage
    monkeypatch.setattr(geometry, "_stage", lambda call, traffic, used, _: stage(call, traffic, used, 20_000))
    assert_same_bits(run(device_backend, block), expected)
