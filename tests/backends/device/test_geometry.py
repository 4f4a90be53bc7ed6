"""How rows are dealt to an H100's threads, and how much of them crosses its memory bus twice."""

from types import SimpleNamespace

import pytest

from xentcli.backends.device.geometry import Traffic, deal_rows
from xentcli.backends.device.row_kernel import row_program
from xentcli.dtypes import FLOAT32

H100 = SimpleNamespace(max_threads=512, max_shared_bytes=227 << 10)
WIDTHS = [1, 10, 33, 100, 256, 1000, 1025, 4099, 32_000, 50_257, 58_000, 128_256, 262_144]


def dealt(width, traffic, rows=1000, address=4096):
    call = row_program(FLOAT32).new_call(rows=rows, tile_width=width, width=width, logits=address)
    return call, deal_rows(H100, call, FLOAT32, traffic)


@pytest.mark.parametrize("itemsize", [2, 4])
@pytest.mark.parametrize("width", WIDTHS)
def test_lanes_depend_on_neither_the_block_nor_the_outputs(width, itemsize):
    alone, _ = dealt(width, Traffic(itemsize), rows=1)
    among_many, _ = dealt(width, Traffic(itemsize, 8, 8, rereads=True), rows=1 << 20, address=4096 + itemsize)
    assert alone.lanes == among_many.lanes


@pytest.mark.parametrize("traffic", [Traffic(2, 0, 2, True), Traffic(4, 0, 4, True), Traffic(2, 4, 0, True)])
@pytest.mark.parametrize("width", WIDTHS)
def test_a_row_that_is_needed_twice_is_staged_as_far_as_it_fits(width, traffic):
    call, launch = dealt(width, traffic)
    assert call.stages_inputs
    assert launch.shared_bytes <= H100.max_shared_bytes
    if call.unstaged:
        staged_bytes = (width - call.unstaged) * (traffic.logits + traffic.other)
        assert staged_bytes > 0.95 * H100.max_shared_bytes


@pytest.mark.parametrize("width", [1000, 50_257])
def test_a_long_row_that_is_read_once_leaves_shared_memory_to_other_groups(width):
    call, launch = dealt(width, Traffic(2))
    assert not call.stages_inputs
    assert launch.shared_bytes <= 8 * launch.threads
