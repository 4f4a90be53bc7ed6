"""Other libraries' arrays on the host are read and filled where they lie."""

import gc
import weakref

import ml_dtypes
import numpy as np
import oracle
import pytest

import xentcli
from xentcli.ops.arrays import as_array

random = np.random.default_rng(0)
LOGITS = random.normal(size=(30, 11)).astype(np.float32)
LABELS = random.integers(0, 11, 30)


class OnlyDLPack:
    def __init__(self, array):
        self.__array = array

    def __dlpack_device__(self):
        return self.__array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.__array.__dlpack__(**options)


class OnlyOldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


class OnlyInterface:
    def __init__(self, array):
        self.__array, self.__array_interface__ = array, array.__array_interface__


EXPORTERS = [OnlyDLPack, OnlyOldDLPack, OnlyInterface]


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_inputs_and_outputs(exporter):
    mask, gradient = LABELS % 3 > 0, np.zeros((11, 30), np.float32).T
    given = exporter(gradient)
    logits = np.repeat(LOGITS, 2, axis=1)[::-1].copy()[::-1, ::2]
    result = xentcli.loss(
        exporter(logits), exporter(LABELS), mask=exporter(mask), backprop=given, output=True
    )
    assert result.backprop is given
    result.backprop = gradient
    oracle.assert_loss(result, oracle.loss(LOGITS, LABELS, mask=mask), outputs=["backprop"])


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_an_update_in_place(exporter):
    params = exporter(values := LOGITS.copy())
    assert xentcli.update(params, LOGITS, op="add", in_place=True).output is params
    np.testing.assert_array_equal(values, 2 * LOGITS)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)], ids=str)
def test_memory_is_shared_kept_and_released(exporter, shape):
    values = np.ones(shape, np.complex64)
    view, alive = as_array(exporter(values)), weakref.ref(values)
    assert (view.shape, view.dtype) == (shape, np.complex64)
    assert np.shares_memory(view, values) or not values.size
    del values
    assert alive() is not None or not view.size
    del view
    gc.collect(0)
    assert alive() is None


def test_bfloat16_by_the_array_interface():
    logits = LOGITS.astype(ml_dtypes.bfloat16)
    oracle.assert_close(xentcli.softmax(OnlyInterface(logits), output=True).output, oracle.softmax(logits))


def test_refusals():
    frozen, both = LOGITS.copy(), np.zeros((30, 22), np.float32)
    frozen.flags.writeable = False
    with pytest.raises(xentcli.XentError, match="output is read-only"):
        xentcli.softmax(LOGITS, output=OnlyDLPack(frozen))
    with pytest.raises(xentcli.XentError, match="output shares memory"):
        xentcli.softmax(OnlyDLPack(both[:, :11]), output=OnlyInterface(both[:, 10:21]))
    xentcli.softmax(OnlyDLPack(both[:, ::2]), output=OnlyInterface(both[:, 1::2]))
    np.testing.assert_allclose(both[:, 1::2], 1 / 11, rtol=1e-6)
    with pytest.raises(xentcli.XentError, match="labels must be a path or an array"):
        xentcli.loss(LOGITS, OnlyDLPack(LABELS.astype(">i8")))
