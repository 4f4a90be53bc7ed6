"""Arrays on a device are viewed and copied as NumPy's are, and jobs use them where they lie."""

import pickle

import numpy as np
import oracle
import pytest
from backends.device.blocks import assert_same_bits, random_block, run

import xentcli
from xentcli.dtypes import BFLOAT16, FLOAT32, FLOAT64, narrow, on_device, to_host, widen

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
