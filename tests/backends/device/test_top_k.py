"""Every way in which a device finds the top k gives the order of a stable sort."""

import numpy as np
import pytest

from xentcli.backends.protocol import RowMath, Rows, Tile
from xentcli.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, narrow, widen


def awkward_rows(classes, inner):
    rows = 3 * np.random.default_rng(classes).standard_normal((9, classes, inner))
    rows[1], rows[2], rows[3] = np.sort(rows[1], 0), -np.sort(rows[2], 0), rows[3].round()
    rows[4] = np.copysign(0, rows[4])
    rows[5, : classes - 3] = -np.inf
    rows[6, ::256] += 50  # all in one thread's share
    rows[7] = -np.abs(rows[7]) * 1e-6
    return rows


CASES = {
    "by insertion": (19, 40, 19, [7]),
    "all gathered": (300, 3, 77, [7, 8, 200]),
    "a power of two": (1000, 1, 256, []),
    "one": (1031, 1, 1, []),
    "by threshold": (5000, 1, 20, []),
    "by threshold in tiles": (20_011, 1, 250, [9000]),
    "a thousand": (50_257, 1, 1024, []),
}


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_against_a_stable_sort(device_backend, dtype, case):
    check(device_backend, dtype, *CASES[case])


def test_float64(device_backend):
    check(device_backend, FLOAT64, *CASES["by threshold in tiles"])


def test_a_list_too_long_for_shared_memory(device_backend):
    check(device_backend, FLOAT32, 30_001, 1, 17_000, [])


def check(backend, dtype, classes, inner, k, cuts):
    logits, real = narrow(awkward_rows(classes, inner), dtype), FLOAT64 if dtype == FLOAT64 else FLOAT32
    rows = Rows(len(logits), inner)
    rows.top_logits, rows.top_indices = (np.zeros((len(logits), k, inner), each) for each in (real, INT32))
    state = backend.tiled(RowMath("none", classes, real, strided=inner > 1), rows)
    for start, stop in zip([0, *cuts], [*cuts, classes], strict=True):
        state.reduce(Tile(start, logits[:, start:stop].copy()))
    state.finish()
    exact = widen(logits, real)
    expected = np.argsort(-exact, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(rows.top_indices, expected)
    np.testing.assert_array_equal(rows.top_logits, np.take_along_axis(exact, expected, axis=1))
