"""PyTorch and JAX tensors on the host are read and filled where they lie."""

import jax
import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from ops.test_arrays import LABELS, LOGITS, OnlyDLPack

import xentcli
from xentcli.ops.arrays import as_array


def test_torch():
    logits = torch.tensor(LOGITS.T.copy(), dtype=torch.bfloat16, requires_grad=True).T
    gradient, exact = torch.empty_like(logits), LOGITS.astype(ml_dtypes.bfloat16)
    result = xentcli.loss(logits, torch.tensor(LABELS), backprop=gradient, output=True)
    assert result.backprop is gradient
    assert as_array(logits).ctypes.data == logits.data_ptr()
    result.backprop = gradient.float().numpy().astype(exact.dtype)
    oracle.assert_loss(result, oracle.loss(exact, LABELS))
    assert xentcli.loss(OnlyDLPack(logits.detach()), LABELS).loss_mean == result.loss_mean

    negated = torch.tensor(1j * LOGITS).conj().imag  # its memory holds the values before the change of sign
    oracle.assert_close(xentcli.softmax(negated, output=True).output, oracle.softmax(-LOGITS))
    for unusable in (negated, torch.zeros(11).expand(30, 11)):
        with pytest.raises(xentcli.XentError, match="output is read-only"):
            xentcli.softmax(LOGITS, output=unusable)
    dense = torch.tensor(LOGITS)
    for unusable in (dense.to_sparse(), dense.to("meta"), dense.to(torch.float8_e4m3fn)):
        with pytest.raises(xentcli.XentError, match="logits must be a path or an array"):
            xentcli.softmax(unusable, output=True)


def test_jax():
    exact = LOGITS.astype(ml_dtypes.bfloat16)
    logits, labels, gradient = jax.device_put((exact, LABELS, np.zeros_like(exact)), jax.devices("cpu")[0])
    result = xentcli.loss(logits, labels, backprop=gradient, output=True)
    assert as_array(logits).ctypes.data == logits.unsafe_buffer_pointer()
    result.backprop = np.asarray(gradient)
    oracle.assert_loss(result, oracle.loss(exact, LABELS))
