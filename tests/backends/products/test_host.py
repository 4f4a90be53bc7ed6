from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import oracle
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import xentcli
from xentcli.backends import open_backend
from xentcli.backends.products.host import HostMultiplier
from xentcli.backends.products.protocol import Factors, HiddenRows
from xentcli.dtypes import BFLOAT16, FLOAT32
from xentcli.stores.buffers import Buffers

ROWS, FEATURES, CLASSES = 120, 40, 5
RANDOM = np.random.default_rng(0)
HIDDEN, HEAD = (RANDOM.standard_normal((rows, FEATURES), np.float32) for rows in (ROWS, CLASSES))
FACTORS = Factors(ROWS, FEATURES, CLASSES, FLOAT32, FLOAT32, False, FLOAT32, backward=False, on_device=False)


class WholeHead:
    def weights(self, span):
        return HEAD

    def bias(self, span):
        return None


@pytest.mark.parametrize(
    "sums_backwards",
    [lambda seat, rows: seat % 12 >= 6, lambda seat, rows: rows < ROWS, lambda seat, rows: seat == 50],
    ids=["as on AVX2", "in small products", "in one seat"],
)
def test_a_row_keeps_its_bits_where_the_order_of_sums_varies(sums_backwards):
    class Uneven(HostMultiplier):
        def multiply(self, left, right, out):
            for seat, row in enumerate(left):
                terms = row[:, None] * right
                out[seat] = np.cumsum(terms[::-1] if sums_backwards(seat, len(left)) else terms, axis=0)[-1]

    multiplier = Uneven(open_backend("numpy"), FACTORS, FLOAT32)

    def logits(start, live):
        with multiplier.band(
            HiddenRows(HIDDEN[start:], live, start + live), WholeHead(), Buffers().take
        ) as band:
            return band.logits((0, CLASSES), "logits")[live]

    everything, some = logits(0, np.arange(ROWS)), np.flatnonzero(RANDOM.random(ROWS - 7) < 0.4)
    np.testing.assert_allclose(everything, HIDDEN @ HEAD.T, atol=1e-4)
    oracle.assert_same_bits(logits(7, some), everything[7 + some])


def test_the_caller_s_blas_gets_its_threads_back():
    with threadpool_limits(3, "blas"):
        before = threadpool_info()
        hidden = np.tile(HIDDEN, (10, 1))
        assert xentcli.softmax(hidden, head=HEAD, indices=True, threads=4).blocks > 1
        assert threadpool_info() == before


def test_onednn_is_used_where_the_processor_has_bfloat16():
    if (
        not list(distributions(name="onednn-cpu-gomp"))
        or "avx512_bf16" not in Path("/proc/cpuinfo").read_text()
    ):
        pytest.skip("it needs the onednn extra, and AVX-512 BF16")
    assert open_backend("cpu").multiplier(FACTORS._replace(hidden_dtype=BFLOAT16, head_dtype=BFLOAT16)).onednn


@pytest.mark.parametrize("name", ["numpy", "cpu"])
@pytest.mark.parametrize(("scale", "cap"), [(0.3, 0), (1, 4), (2, 5)])
def test_a_scale_and_a_cap(name, scale, cap):
    multiplier = open_backend(name).multiplier(FACTORS._replace(scale=scale, cap=cap, backward=True))
    scaled, live, span = np.float64(HIDDEN) @ HEAD.T * scale, np.arange(ROWS), (0, CLASSES)
    slope = scale / np.cosh(scaled / cap) ** 2 if cap else np.full_like(scaled, scale)
    with multiplier.band(HiddenRows(HIDDEN, live, live), WholeHead(), Buffers().take) as band:
        logits = band.logits(span, "logits")
        np.testing.assert_allclose(logits, cap * np.tanh(scaled / cap) if cap else scaled, atol=1e-4)
        band.gradient_buffer(span)[...] = 1
        band.multiply_back(span)
        np.testing.assert_allclose(band.gradient(), slope @ HEAD, atol=1e-4)
