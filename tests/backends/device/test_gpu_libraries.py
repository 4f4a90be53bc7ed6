"""CuPy, PyTorch and JAX arrays on a GPU. These tests need one, and skip a library that is missing."""

import os

import ml_dtypes
import numpy as np
import oracle
import pytest

import xentcli

random = np.random.default_rng(0)
LOGITS = random.normal(size=(300, 1031)).astype(ml_dtypes.bfloat16)
LABELS = random.integers(0, 1031, 300)
EXPECTED = oracle.loss(LOGITS, LABELS)


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return torch


@pytest.fixture
def jax(gpu):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX was installed without CUDA")
    return jax


def check(result, losses, gradient):
    assert result.backend == "cuda"
    result.output, result.backprop = losses, gradient
    oracle.assert_loss(result, EXPECTED)


def test_cuda_cupy(cupy):
    result = xentcli.loss(cupy.asarray(LOGITS), cupy.asarray(LABELS), output=True, backprop=True)
    check(result, result.output.get(), result.backprop.get())


def test_cuda_array_interface_alone(cupy):
    class Bare:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    transposed, losses = cupy.asarray(LOGITS.T.astype(np.float32), order="C").T, cupy.empty(300, np.float32)
    xentcli.loss(Bare(transposed), LABELS, output=Bare(losses))
    oracle.assert_close(losses.get(), EXPECTED.output)


def test_cuda_torch(torch):
    logits = torch.tensor(LOGITS.astype(np.float32), dtype=torch.bfloat16, device="cuda", requires_grad=True)
    result = xentcli.loss(logits, torch.tensor(LABELS, device="cuda"), output=True, backprop=True)
    assert result.backprop.dtype == torch.bfloat16
    check(result, result.output.cpu().numpy(), result.backprop.float().cpu().numpy().astype(LOGITS.dtype))


def test_cuda_jax(jax):
    logits, labels = jax.numpy.asarray(LOGITS), jax.numpy.asarray(LABELS)
    gradient = jax.numpy.zeros_like(logits)
    result = xentcli.loss(logits, labels, output=True, backprop=gradient)
    check(result, np.asarray(jax.numpy.from_dlpack(result.output)), np.asarray(gradient))
    with pytest.raises(xentcli.XentError, match="backprop is read-only"):
        xentcli.loss(logits, labels, backprop=gradient)  # JAX would go on showing its copy on the host


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_cuda_work_on_the_callers_stream_comes_first(request, library):
    module = request.getfixturevalue(library)
    if library == "cupy":
        (update, output), stream = module.zeros((2, 1 << 26), "f4"), module.cuda.Stream(non_blocking=True)
    else:
        (update, output), stream = (
            module.zeros(2, 1 << 26, device="cuda"),
            module.cuda.stream(module.cuda.Stream()),
        )
    xentcli.update(update, update, op="add", output=output)  # so that no build delays the next
    with stream:
        for _ in range(200):
            update += 1
        xentcli.update(update, update, op="add", output=output)
        assert float(output.min()) == 400


def test_cuda_work_that_jax_has_queued_comes_first(jax):
    count = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: jax.numpy.floor(y) + 1, x))
    for _ in range(2):
        counted = count(jax.numpy.zeros(1 << 26))
        assert float(xentcli.update(counted, counted, op="add", output=True).output.min()) == 400
