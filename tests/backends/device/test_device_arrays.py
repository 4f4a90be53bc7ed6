"""Arrays on a device are viewed and copied as NumPy's are, and jobs use them where they lie."""

import pickle

import numpy as np
import oracle
import pytest
from backends.device.blocks import assert_same_bits, random_block, run

import xentcli
from xentcli.backends.exact_sums import Key, sum_by_key, with_carries
from xentcli.device_array import on_device, to_host
from xentcli.dtypes import BFLOAT16, FLOAT32, FLOAT64, narrow, widen

random = np.random.default_rng(0)
VIEWS = [
    np.s_[1:3],
    np.s_[:, 1:],
    np.s_[::-1, 2, ::2],
    np.s_[:, :, :, :, :, 3:600],
    np.s_[::2, ::2, ::2, ::2, ::2, ::3],
    np.s_[2, 1, 0, 1, 2, 5, ...],
    np.s_[:, :0],
]


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "c16"])
def test_views_read_and_write_what_numpys_do(device_backend, dtype):
    values = random.integers(0, 255, (4, 3, 3, 3, 3, 608)).astype(dtype)
    placed = device_backend.place(values)
    for view in VIEWS:
        assert placed[view].flags.c_contiguous == values[view].flags.c_contiguous
        np.testing.assert_array_equal(to_host(placed[view].reshape(-1)), values[view].reshape(-1))
        values[view] = placed[view] = random.integers(0, 255, values[view].shape).astype(dtype)
        np.testing.assert_array_equal(to_host(placed), values)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(placed)), values)


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", BFLOAT16, "f8"], ids=str
)
def test_conversions(device_backend, dtype):
    dtype, numbers = np.dtype(dtype), random.normal(size=(3, 1, 70)) * 1000
    values = narrow(numbers, dtype) if dtype == BFLOAT16 else numbers.astype(np.int64).astype(dtype)
    repeated = device_backend.place(values).broadcast_to((3, 5, 70))
    for wide in (FLOAT32, FLOAT64, np.dtype("c16")):
        expected = np.broadcast_to(widen(values, wide), (3, 5, 70))
        np.testing.assert_array_equal(to_host(widen(repeated, wide)), expected)


@np.errstate(all="ignore")
def test_arithmetic_gives_numpys_bits(device_backend):
    floats = np.append(random.normal(size=297) * 9, [np.nan, np.inf, -0.0])
    whole = random.integers(-3, 9, 300)
    on_host = floats.astype("f4"), floats[::-1].copy(), whole, whole.astype("u1"), whole > 2
    placed = [device_backend.place(array) for array in on_host]
    for stays, formula in [
        (True, lambda f4, f8, i8, u1, flags: np.ceil(np.fmax(f4 * 0.1, 0)) - f4 * f4),
        (True, lambda f4, f8, i8, u1, flags: f4 - f8 * flags - i8),
        (True, lambda f4, f8, i8, u1, flags: (2 * i8 - u1 - 1).astype("i2")),
        (True, lambda f4, f8, i8, u1, flags: u1 - 7),
        (True, lambda f4, f8, i8, u1, flags: ((u1 != -100) & (i8 >= 0) & (f4 < 0.1)) != flags),
        (True, lambda f4, f8, i8, u1, flags: np.isfinite(f8[::2]) & (i8[::2] < 2.5)),
        (False, lambda f4, f8, i8, u1, flags: np.exp(f4) + on_host[1]),
        (False, lambda f4, f8, i8, u1, flags: i8.view("u8") >= 5),
    ]:
        actual, expected = formula(*placed), formula(*on_host)
        assert on_device(actual) == stays
        np.testing.assert_array_equal(to_host(actual), expected, strict=True)
    assert np.count_nonzero(placed[-1]) == on_host[-1].sum()


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("sizes", [(), (15, 2), (5000,)], ids=str)
def test_sums_by_key_are_those_of_the_host(device_backend, dtype, sizes):
    limits, place = np.finfo(dtype), device_backend.place
    values = (random.normal(size=40_000) * 2.0 ** random.integers(-170, 100, 40_000)).astype(dtype)
    values[:7] = np.nan, np.inf, -np.inf, limits.max, limits.min, limits.smallest_subnormal, 0
    keys = [Key(random.integers(-1, size + 1, len(values), np.int16), size) for size in sizes]
    placed = [Key(place(array), size) for array, size in keys]
    tables = device_backend.sum_by_key(placed, place(values)), sum_by_key(keys, values)
    for _ in range(tables[0].shape[1]):
        tables = [with_carries(table) for table in tables]
    np.testing.assert_array_equal(*tables)


@pytest.mark.parametrize("offset", [1, 3])
@pytest.mark.parametrize(
    ("shape", "tile_width"),
    [((131, 10, 1), 0), ((3, 50257, 1), 0), ((2, 300, 37), 0), ((9, 1031, 1), 400)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("op", ["softmax", "loss", "compare"])
def test_unaligned_views_give_the_bits_of_host_arrays(device_backend, op, dtype, shape, tile_width, offset):
    def place(array):
        view = device_backend.empty((offset + array.size,), array.dtype)[offset:].reshape(array.shape)
        view[...] = array
        return view

    block = random_block(op, shape, dtype)
    assert_same_bits(run(device_backend, block, tile_width, place), run(device_backend, block, tile_width))


@pytest.mark.parametrize(("shape", "axis"), [((300, 1031), 1), ((3, 1500, 5), 1), ((2, 300_000), 1)], ids=str)
def test_jobs_run_where_their_arrays_are(device_backend, shape, axis):
    logits = random.normal(size=shape).astype(FLOAT32)
    labels = random.integers(0, shape[axis], shape[:axis] + shape[axis + 1 :])
    gradient = device_backend.empty(shape, FLOAT32)
    placed = map(device_backend.place, (logits, labels))
    result = xentcli.loss(*placed, axis=axis, output=True, backprop=gradient, reduction="mean", worst=2)
    assert result.device == device_backend.device
    assert result.backprop is gradient
    result.output, result.backprop = fetched(result.output), to_host(gradient)
    oracle.assert_loss(result, oracle.loss(logits, labels, axis=axis, reduction="mean"))


@pytest.mark.parametrize("spoiled", [False, True])
def test_statistics_on_the_device_are_those_of_the_host(device_backend, spoiled):
    logits, other = random.normal(size=(2, 40_000, 7)).astype(FLOAT32)
    other[:5000] = logits[:5000]  # so that some rows that count are 0, as ignored ones are
    logits[-1, 0] = np.nan if spoiled else 0
    rows = {"labels": random.integers(0, 8, 40_000, np.uint8), "mask": random.integers(0, 5, 40_000)}
    rows["labels"][-1] = rows["mask"][-1] = 1
    weighted = rows | {"sample_weights": random.random(40_000, FLOAT32)}
    figures = {"per_class": True, "calibration": True, "top_k": 2, "worst": 3}
    for job, arrays, options in [
        (xentcli.compare, rows | {"reference": logits, "candidate": other}, {}),
        (xentcli.loss, weighted | {"logits": logits}, figures | {"backprop": True, "reduction": "mean"}),
    ]:
        placed = {name: device_backend.place(array) for name, array in arrays.items()}
        actual = vars(job(**placed, **options, ignore_index=7))
        expected = vars(job(**arrays, **options, ignore_index=7, backend="numpy"))
        for key in expected.keys() - {"backend", "device", "seconds", "blocks", "backprop", "worst"}:
            assert_alike(actual[key], expected[key], 1e-2 if key.startswith(("kl_p", "kl_med")) else 1e-4)


def assert_alike(actual, expected, tolerance):
    if isinstance(expected, dict):
        actual, expected = list(actual.items()), list(expected.items())
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair, tolerance)
    else:
        assert actual == (pytest.approx(expected, rel=tolerance) if isinstance(expected, float) else expected)


def test_a_bad_value_among_many_is_named(device_backend):
    logits, place = device_backend.place(np.zeros((40_000, 3), FLOAT32)), device_backend.place
    labels, weights = np.zeros(40_000, int), np.ones(40_000)
    labels[39_000], weights[38_000] = 3, np.inf
    with pytest.raises(xentcli.XentError, match=r"label 3 at \[39000\]"):
        xentcli.loss(logits, place(labels), backprop=True, reduction="mean")
    with pytest.raises(xentcli.XentError, match=r"weight inf at \[38000\]"):
        xentcli.loss(logits, place(labels % 3), sample_weights=place(weights))


def fetched(array):
    """A new array on a GPU is CuPy's."""
    return to_host(array) if on_device(array) else array.get()


def test_strided_arrays_files_and_host_arrays_mix(device_backend, tmp_path):
    logits = random.normal(size=(4, 9, 40)).astype(FLOAT32)
    one_hot = np.eye(33, dtype=np.int64)[random.integers(0, 33, (1, 8))]
    mask, padded = random.random((4, 8)) < 0.7, device_backend.place(np.zeros_like(logits))
    result = xentcli.loss(
        device_backend.place(logits)[:, :-1, :33],
        device_backend.place(one_hot),
        mask=device_backend.place(mask),
        backprop=padded[:, 1:, 7:],
        output=tmp_path / "losses.npy",
    )
    result.output, result.backprop = np.load(result.output), to_host(padded)[:, 1:, 7:]
    oracle.assert_loss(result, oracle.loss(logits[:, :-1, :33], np.tile(one_hot, (4, 1, 1)), mask=mask))
    assert not to_host(padded)[:, 0].any()

    on_host = np.empty_like(logits)
    xentcli.softmax(device_backend.place(logits), output=on_host)
    oracle.assert_close(on_host, oracle.softmax(logits))


def test_an_update_in_place_keeps_subnormals(device_backend):
    old = np.linspace(0, 1e-38, 20011, dtype=FLOAT32)
    params = device_backend.place(old)[1:]
    assert xentcli.update(params, device_backend.place(old)[1:], op="add", in_place=True).output is params
    np.testing.assert_array_equal(to_host(params), (old + old)[1:])


def test_an_update_in_place_is_staged_where_it_must_be(device_backend):
    old = np.array([1, np.nan, 3, 4, 5], FLOAT32)
    params, ones = device_backend.place(old), device_backend.place(np.ones(5, FLOAT32))
    with pytest.raises(xentcli.XentError, match="update holds NaN"):
        xentcli.update(ones, params, op="add", in_place=True)
    np.testing.assert_array_equal(to_host(ones), 1)
    assert "1 NaN" in xentcli.update(params, ones, op="add", in_place=True, as_given=True).warnings[0]
    xentcli.update(params[3:], params[2:4], op="add", in_place=True, as_given=True)
    np.testing.assert_array_equal(to_host(params), [2, np.nan, 4, 9, 11])


def test_refusals(device_backend):
    both = device_backend.place(np.zeros((6, 20), FLOAT32))
    xentcli.softmax(both[:3], output=both[3:])
    xentcli.softmax(both[:, :10], output=both[:, 10:])
    for logits, output in [(both[:3], both[2:5]), (both[:, :10], both[:, 9:19])]:
        with pytest.raises(xentcli.XentError, match="output shares memory"):
            xentcli.softmax(logits, output=output)
    with pytest.raises(xentcli.XentError, match="output is read-only"):
        xentcli.softmax(both[:3], output=both[3:4].broadcast_to((3, 20)))
    with pytest.raises(xentcli.XentError, match=r"arrays on a GPU need backend='(cuda|sycl)'"):
        xentcli.softmax(both, output=True, backend="cpu")
    with pytest.raises(xentcli.XentError, match="on GPU 0, not 1; drop device"):
        xentcli.softmax(both, output=True, device=1)
