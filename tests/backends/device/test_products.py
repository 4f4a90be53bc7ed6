"""The device's products: what they cost on CUDA, how tensor cores round, and a head's scale and cap."""

from contextlib import ExitStack

import numpy as np
import oracle
import pytest
from cuda_emulator import machine

import xentcli
from xentcli.backends.products.protocol import Factors, HiddenRows, KeptTiles
from xentcli.device_array import to_host
from xentcli.dtypes import BFLOAT16, FLOAT16, FLOAT32

ROWS, FEATURES, CLASSES = 32_768, 4096, 128_256
# Of one product of a row with the head.
ROW_OPERATIONS = 2 * FEATURES * CLASSES


def cost_of_loss(gpu, rows=ROWS, dtype=BFLOAT16, bias=False, backprop=False, labels=None, **options):
    """Of a call on arrays on the GPU. Only the kernels run that find out which rows count."""
    labels = np.ones(rows, np.int64) if labels is None else labels
    options = {name: gpu.place(v) if isinstance(v, np.ndarray) else v for name, v in options.items()}
    labels, losses = gpu.place(labels), gpu.empty((rows,), FLOAT32)
    with machine.recording(only=("elementwise", "copy", "sum_by_key")) as record:
        hidden, head = gpu.empty((rows, FEATURES), dtype), gpu.empty((CLASSES, FEATURES), dtype)
        options["head_bias"] = gpu.empty((CLASSES,), dtype) if bias else None
        options["backprop"] = gpu.empty(hidden.shape, dtype) if backprop else None
        xentcli.loss(hidden, labels, head=head, output=losses, **options)
    return record


@pytest.mark.emulator
class TestALargeLoss:
    @pytest.mark.parametrize("memory", ["128MiB", "4GiB"])
    def test_is_one_band_whatever_the_host_s_budget(self, gpu, memory):
        cost = cost_of_loss(gpu, memory=memory, threads=16)
        assert cost.waits <= 3
        assert cost.operations == {2: ROWS * ROW_OPERATIONS}
        assert cost.launches["rows"] == 5  # one for each tile, and one to finish
        assert not cost.launches["gather"] + cost.launches["scatter"]

    @pytest.mark.parametrize("by", ["a mask", "a mask of integers", "labels"])
    def test_multiplies_only_the_rows_that_count_and_moves_no_logit(self, gpu, by):
        counts = np.random.default_rng(0).permutation(ROWS) % 2 == 0
        given = {
            "a mask": {"mask": counts},
            "a mask of integers": {"mask": counts.astype(np.int64)},
            "labels": {"labels": np.where(counts, 1, -100)},
        }
        cost = cost_of_loss(gpu, **given[by])
        assert cost.waits <= 3
        assert cost.operations == {2: ROWS // 2 * ROW_OPERATIONS}
        assert (cost.launches["rows"], cost.launches["gather"], cost.launches["scatter"]) == (5, 1, 0)

    def test_takes_no_pass_over_the_logits_for_a_bias(self, gpu):
        plain, biased = cost_of_loss(gpu), cost_of_loss(gpu, bias=True)
        assert biased.waits <= 3
        # A pass would have a group for each row at least. These only widen the bias.
        assert (biased.groups - plain.groups).total() < 100

    def test_pads_no_rows(self, gpu):
        assert cost_of_loss(gpu, rows=4100).operations == {2: 4100 * ROW_OPERATIONS}

    @pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=["bfloat16", "float16"])
    def test_has_its_gradient_on_tensor_cores(self, gpu, dtype):
        cost = cost_of_loss(gpu, dtype=dtype, backprop=True)
        assert cost.operations == {2: 3 * ROWS * ROW_OPERATIONS}

    def test_has_smaller_bands_on_a_full_gpu(self, gpu, monkeypatch):
        given = machine.held_bytes() + (2 * 1000 + CLASSES) * FEATURES * BFLOAT16.itemsize
        monkeypatch.setattr(machine, "free_bytes", given + (2 << 30))
        cost = cost_of_loss(gpu, rows=1000, backprop=True)
        assert cost.peak_bytes - given < 220 << 20  # one band would take over 400 MiB
        assert cost.operations[2] >= 3 * 1000 * ROW_OPERATIONS


class Head:
    """A `HeadReader` of host arrays."""

    on_device = False

    def __init__(self, weights, bias):
        self._weights, self._bias, self.placed = weights, bias, KeptTiles()

    def weights(self, span):
        return self._weights[slice(*span)]

    def bias(self, span):
        return None if self._bias is None else self._bias[slice(*span)]


def open_band(stack, backend, hidden, head, bias=None, live=None, **steps):
    (rows, features), live = hidden.shape, np.arange(len(hidden)) if live is None else live
    factors = Factors(
        rows, features, len(head), hidden.dtype, head.dtype, False, FLOAT32, True, False, **steps
    )
    band = backend.multiplier(factors).band(HiddenRows(hidden, live), Head(head, bias), None)
    return stack.enter_context(band)


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.mark.parametrize("features", [16, 768, 4096, 8192])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_bound_for_tensor_cores(gpu, stack, dtype, features):
    """Each state is parallel to a row of the head, or of one sign with it, so that no truncation cancels."""
    random = np.random.default_rng(features)
    values = np.concatenate([random.normal(size=(4, features)), 1 + random.random((4, features))])
    # Just under what is dropped beside the first product.
    values[-1], values[-1, 0] = 0.99 * 2.0**-6, 2.0**6.5
    head = oracle.stored(values, dtype)
    exact = oracle.exact(head).astype(np.float64)
    logits = to_host(open_band(stack, gpu, head, head).logits((0, len(head)), "logits"))
    errors = np.abs(logits - exact @ exact.T) / (np.abs(exact) @ np.abs(exact).T)
    assert errors.max() <= 1e-6 + 4e-8 * min(features, 4096)


@pytest.mark.emulator
def test_the_emulator_truncates_as_tensor_cores_do(gpu, stack):
    """Beside 1, each of these products is dropped, though a float32 sum of them alone would be exact."""
    hidden, head = np.full((2, 1, 4096), 2.0**-13)
    hidden[0, 0] = head[0, 0] = 1
    band = open_band(stack, gpu, oracle.stored(hidden, "bfloat16"), oracle.stored(head, "bfloat16"))
    assert to_host(band.logits((0, 1), "logits")).item() == 1


@pytest.mark.parametrize("steps", [{"scale": 0.3}, {"cap": 4.0}, {"scale": 2.5, "cap": 6.0}], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_scale_and_a_cap(device_backend, stack, dtype, steps):
    random, scale, cap, live = np.random.default_rng(0), steps.get("scale", 1), steps.get("cap"), [0, 2, 3]
    stored = [oracle.stored(random.normal(size=shape), dtype) for shape in ((5, 9), (70, 9), (70,))]
    stored[2][7] = oracle.stored([-np.inf], dtype)[0]  # a masked class
    hidden, head, bias = (oracle.exact(array).astype(np.float64) for array in stored)
    logits, pull = (hidden @ head.T + bias) * scale, random.normal(size=(5, 70)).astype(FLOAT32)
    slope = scale / np.cosh(logits / cap) ** 2 if cap else scale
    logits = np.where(np.isinf(logits), logits, cap * np.tanh(logits / cap)) if cap else logits

    band = open_band(stack, device_backend, *stored, np.array(live), **steps)
    np.testing.assert_allclose(to_host(band.logits((0, 70), "logits")[:])[live], logits[live], 1e-5, 1e-5)
    band.gradient_buffer((0, 70))[...] = pull
    band.multiply_back((0, 70))
    expected = (pull * slope) @ head * np.isin(np.arange(5), live)[:, None]
    np.testing.assert_allclose(to_host(band.gradient()), expected, atol=1e-4 * np.abs(expected).max())


def test_a_float16_head_keeps_gradients_of_any_size(device_backend, stack):
    random = np.random.default_rng(0)
    hidden, head = (random.normal(size=(count, 9)).astype(FLOAT16) for count in (5, 300))
    sizes = np.array([[1e-30], [1e-9], [1], [1e30], [0]])
    pull = (sizes * random.random((5, 300)) ** 8).astype(FLOAT32)
    band = open_band(stack, device_backend, hidden, head)
    band.gradient_buffer((0, 300))[...] = pull
    band.multiply_back((0, 300))
    exact, weights = pull.astype(np.float64), head.astype(np.float64)
    assert (np.abs(to_host(band.gradient()) - exact @ weights) <= 1e-5 * (exact @ np.abs(weights))).all()


@pytest.mark.parametrize("classes", [10, 40_001])
def test_the_row_kernel_finds_seated_rows_and_adds_the_bias(gpu, classes):
    """Short rows share a group. Long ones have one each, are staged in shared memory, and come in tiles."""
    random = np.random.default_rng(classes)
    shapes = (2, 6, 3), (classes, 3), (classes,)
    (first, second), head, bias = (random.integers(-12, 13, shape).astype(FLOAT32) / 8 for shape in shapes)
    logits, other = (each.astype(np.float64) @ head.T + bias for each in (first, second))
    labels, mask = random.integers(classes, size=6), np.array([0, 1, 0, 0, 1, 1], bool)
    given = {"head": head, "head_bias": bias, "mask": mask, "output": True, "backend": "cuda"}

    result, expected = (
        xentcli.loss(first, labels, backprop=True, **given),
        oracle.loss(logits, labels, mask=mask),
    )
    oracle.assert_close(result.output, expected.output, expected.output_scale)
    np.testing.assert_allclose(result.backprop, (expected.backprop @ head).astype(float), atol=1e-5)
    oracle.assert_compare(xentcli.compare(first, second, **given), oracle.compare(logits, other, mask=mask))
    del given["mask"]
    top = xentcli.softmax(first, top_k=3, indices=True, **given)
    np.testing.assert_array_equal(top.indices, oracle.top_k(logits, 3)[1])
