"""Every way to multiply on the host, against products in long double."""

from importlib.metadata import distributions
from itertools import product
from pathlib import Path

import numpy as np
import oracle
import pytest

from xentcli.backends import open_backend
from xentcli.backends.cpu.products import CoreMultiplier, Multiplication
from xentcli.backends.products.onednn import open_onednn
from xentcli.backends.products.protocol import Factors, HiddenRows
from xentcli.dtypes import BFLOAT16, FLOAT32, FLOAT64
from xentcli.stores.buffers import Buffers

SETS = ["avx512", "avx2", "baseline"]
WIDENING = ["numpy", *SETS]
NARROW = [*(f"{name} pairs in software" for name in SETS), "avx512 pairs", "avx512 onednn"]
CPU_FLAGS = Path("/proc/cpuinfo").read_text().split() if Path("/proc/cpuinfo").exists() else []


class Head:
    def __init__(self, weights, bias, transposed):
        self._weights, self._bias, self._transposed = weights, bias, transposed

    def weights(self, span):
        tile = self._weights[slice(*span)]
        return np.ascontiguousarray(tile.T if self._transposed else tile)

    def bias(self, span):
        return None if self._bias is None else self._bias[slice(*span)]


@pytest.fixture
def products(way, monkeypatch):
    """The logits of those rows, and the gradient of their hidden states. The head's is added to `sums`."""
    name, _, narrow = way.partition(" ")
    backend = open_backend("numpy" if name == "numpy" else "cpu")
    if name != "numpy":
        if name not in backend.usable or (narrow == "pairs" and "avx512_bf16" not in CPU_FLAGS):
            pytest.skip(f"this processor does not run {way}")
        monkeypatch.setattr(backend, "device", name)
    if narrow == "onednn":
        # Without AMX it has other kernels, which serve to test how it is called.
        narrow = open_onednn() or pytest.skip("it needs the onednn extra")
    elif narrow:
        narrow = Multiplication[narrow.upper().replace(" ", "_")]

    def multiply(
        hidden, head, of_logits, bias=None, live=None, transposed=False, real=FLOAT32, sums=None, **steps
    ):
        dtypes = hidden.dtype, head.dtype
        factors = Factors(100, *head.shape[::-1], *dtypes, transposed, real, True, False, **steps)
        if name == "numpy":
            multiplier = backend.multiplier(factors)
        else:
            multiplier = CoreMultiplier(backend.core, backend.build, factors, narrow or None)
        live, tiles = np.arange(len(hidden)) if live is None else live, []
        rows = HiddenRows(hidden, live)
        with multiplier.band(rows, Head(head, bias, transposed), Buffers().take) as band:
            for start in range(0, len(head), multiplier.width):
                span = start, min(start + multiplier.width, len(head))
                tiles.append(band.logits(span, "logits")[live])
                band.gradient_buffer(span)[...] = of_logits[:, slice(*span)]
                if sums is not None:
                    own = [each[slice(*span)].astype(multiplier.dtype) for each in sums]
                    band.add_head_gradient(span, *own)
                    sums[0][slice(*span)], sums[1][slice(*span)] = own
                band.multiply_back(span)
            return np.concatenate(tiles, axis=1), band.gradient().copy()

    return multiply


def normal(shape, dtype="float32"):
    values = oracle.stored(np.random.default_rng(shape).standard_normal(shape), dtype)
    return values.view(BFLOAT16) if dtype == "bfloat16" else values


def bfloat16(values):
    return oracle.stored(values, "bfloat16").view(BFLOAT16)


def check(products, hidden, head, bias=None, scale=1.0, cap=0.0, bound=1e-5, **options):
    of_logits = normal((len(hidden), len(head)))
    logits, gradient = products(hidden, head, of_logits, bias, scale=scale, cap=cap, **options)
    h, w, b = oracle.exact(hidden), oracle.exact(head), 0 if bias is None else oracle.exact(bias)
    scaled, sizes = (h @ w.T + b) * scale, (abs(h) @ abs(w).T + abs(b)) * scale
    assert (abs(logits - (cap * np.tanh(scaled / cap) if cap else scaled)) <= bound * sizes).all()
    of_sums = of_logits * np.longdouble(scale) / (np.cosh(scaled / cap) ** 2 if cap else 1)
    assert (abs(gradient - of_sums @ w) <= bound * scale * (abs(of_logits) @ abs(w))).all()


# Rows, features and classes: around the edges of a vector, a strip, a run, a panel, a block and a tile.
SHAPES = [(1, 2, 1), (7, 18, 10), (9, 130, 49), (17, 258, 100), (3, 1100, 210), (5, 34, 1101)]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("way", WIDENING)
def test_awkward_shapes_in_both_layouts(products, transposed):
    for rows, features, classes in [
        *SHAPES,
        (8, 1, 17),
        (6, 127, 33),
        (5, 301, 2),
        (6, 2101, 9),
        (9, 256, 20),
    ]:
        factors = normal((rows, features)), normal((classes, features)), normal((classes,))
        check(products, *factors, transposed=transposed)
        check(products, *factors, transposed=transposed, real=FLOAT64, bound=1e-14)


@pytest.mark.parametrize("way", NARROW)
def test_awkward_shapes_in_bfloat16(products):
    for rows, features, classes in [*SHAPES, (130, 6, 3)]:
        shapes = (rows, features), (classes, features), (classes,)
        check(products, *(normal(shape, "bfloat16") for shape in shapes), scale=0.5)


@pytest.mark.parametrize("way", WIDENING)
def test_every_mix_of_dtypes(products):
    dtypes = ["float16", "bfloat16", "float32", "float64"]
    for first, second, transposed, classes in product(range(4), range(4), [False, True], [3, 16]):
        factors = (
            normal((9, 259), dtypes[first]),
            normal((classes, 259), dtypes[second]),
            normal((classes,), dtypes[second]),
        )
        options = {"real": FLOAT64, "bound": 1e-14} if 3 in (first, second) else {}
        check(products, *factors, transposed=transposed, **options)


@pytest.mark.parametrize(("scale", "cap"), [(0.3, 0), (1, 4), (2, 30)])
@pytest.mark.parametrize("way", WIDENING + NARROW)
def test_a_scale_and_a_cap(products, scale, cap):
    # Two tiles; sums that are taken in several blocks, of which only the last may cap them; few classes.
    for shapes in [((2, 8), (1030, 8), (1030,)), ((1, 600), (150, 600), (150,)), ((2, 256), (3, 256), (3,))]:
        check(products, *(normal(shape, "bfloat16") for shape in shapes), scale=scale, cap=cap)


@pytest.mark.parametrize("way", WIDENING + NARROW)
def test_a_masked_class_stays_masked_under_a_cap(products):
    hidden, head = normal((2, 4), "bfloat16"), normal((3, 4), "bfloat16")
    logits, gradient = products(hidden, head, np.float32([[1, 0, 1]]), np.float32([0, -np.inf, 0]), cap=5.0)
    assert (logits[:, 1] == -np.inf).all()
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("way", WIDENING + NARROW[:-1])
@pytest.mark.parametrize("classes", [2, 16])
def test_small_terms_after_a_large_one_are_not_lost(products, classes):
    """Each is half a unit in the last place of the first, so a plain running sum would drop them all."""
    check(products, bfloat16([[1] + [2.0**-24] * 4095]), bfloat16(np.ones((classes, 4096))))


@pytest.mark.parametrize("way", WIDENING + NARROW)
def test_subnormal_values_count(products):
    hidden = bfloat16([[2.0**-127, 0], [1, 1], [0, 2.0**127]])
    head = bfloat16([[2.0**127, 2.0**-128], [1, 1]])
    logits, _ = products(hidden, head, np.zeros((3, 2)))
    assert logits[:, 0].tolist() == [1, 2.0**127, 0.5]


@pytest.mark.parametrize("way", WIDENING + NARROW)
@pytest.mark.parametrize("classes", [4, 53])
def test_a_row_s_bits_depend_on_no_other_row(products, classes):
    hidden, head = normal((70, 300), "bfloat16"), normal((classes, 300), "bfloat16")
    of_logits = normal((70, classes))
    logits, gradient = products(hidden, head, of_logits, cap=30.0)
    for start, live in [(7, np.flatnonzero(normal((63,)) > 0)), (69, np.arange(1))]:
        spoiled = bfloat16(np.full((70 - start, 300), np.nan))
        spoiled[live] = hidden[start + live]
        some_logits, some_gradient = products(spoiled, head, of_logits[start:], live=live, cap=30.0)
        oracle.assert_same_bits(some_logits, logits[start + live])
        oracle.assert_same_bits(some_gradient[live], gradient[start + live])
        assert not np.delete(some_gradient, live, axis=0).any()


@pytest.mark.parametrize(
    ("instructions", "changes", "expected"),
    [
        ("avx512", {}, "pairs"),
        ("amx", {}, "onednn"),
        (None, {}, None),
        ("avx512", {"features": 63}, None),
        ("avx512", {"transposed": True}, None),
        ("avx512", {"hidden_dtype": FLOAT32}, None),
        ("amx", {"real": FLOAT64}, None),
    ],
)
def test_the_choice_of_bfloat16_instructions(monkeypatch, instructions, changes, expected):
    backend = open_backend("cpu")
    monkeypatch.setattr(backend, "device", "avx512")
    monkeypatch.setattr(backend.core, "bfloat16_instructions", lambda: instructions)
    factors = Factors(100, 64, 1000, BFLOAT16, BFLOAT16, False, FLOAT32, False, False)._replace(**changes)
    ways = {"pairs": Multiplication.PAIRS, "onednn": open_onednn(), None: None}
    assert backend.multiplier(factors).narrow is ways[expected]


@pytest.mark.skipif(not CPU_FLAGS, reason="it needs /proc/cpuinfo")
def test_the_core_finds_the_processor_s_bfloat16_instructions():
    expected = "amx" if "amx_bf16" in CPU_FLAGS else "avx512" if "avx512_bf16" in CPU_FLAGS else None
    assert open_backend("cpu").core.bfloat16_instructions() == expected


def test_onednn_loads_if_it_is_installed():
    assert bool(open_onednn()) == bool(list(distributions(name="onednn-cpu-gomp")))


@pytest.mark.parametrize(("real", "bound"), [(FLOAT32, 1e-5), (FLOAT64, 1e-14)])
@pytest.mark.parametrize("way", WIDENING)
def test_the_heads_gradient_is_added_over_the_live_rows(products, real, bound):
    # The last has more rows than one block of terms, and more classes than are packed at once.
    for rows, features, classes in [*SHAPES, (150, 400, 13), (2600, 2, 430)]:
        hidden, of_logits = normal((rows, features), "bfloat16"), normal((rows, classes))
        live, sums = (
            np.flatnonzero(np.arange(rows) % 5 != 1),
            (np.ones((classes, features)), np.ones(classes)),
        )
        products(hidden, normal((classes, features)), of_logits, live=live, real=real, sums=sums, scale=0.5)
        left, right = oracle.exact(of_logits[live]).T / 2, oracle.exact(hidden[live])
        assert (abs(sums[0] - 1 - left @ right) <= bound * (1 + abs(left) @ abs(right))).all()
        assert (abs(sums[1] - 1 - left.sum(axis=1)) <= bound * (1 + abs(left).sum(axis=1))).all()
