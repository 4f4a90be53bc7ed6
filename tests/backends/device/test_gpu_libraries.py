"""CuPy, PyTorch and JAX arrays on a GPU. The last two need a real one, and their builds for CUDA."""

import os

import ml_dtypes
import numpy as np
import oracle
import pytest
from ops.test_arrays import OnlyDLPack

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


def test_cuda_dlpack_alone(cupy):
    """This is how JAX's arrays come."""
    with cupy.cuda.Stream(non_blocking=True):
        logits, losses = cupy.asarray(LOGITS.astype(np.float32)), cupy.empty(300, np.float32)
        xentcli.loss(OnlyDLPack(logits), LABELS, output=OnlyDLPack(losses))
        oracle.assert_close(losses.get(), EXPECTED.output)


@pytest.mark.real_gpu
def test_cuda_torch(torch):
    logits = torch.tensor(LOGITS.astype(np.float32), dtype=torch.bfloat16, device="cuda", requires_grad=True)
    result = xentcli.loss(logits, torch.tensor(LABELS, device="cuda"), output=True, backprop=True)
    assert result.backprop.dtype == torch.bfloat16
    check(result, result.output.cpu().numpy(), result.backprop.float().cpu().numpy().astype(LOGITS.dtype))


@pytest.mark.real_gpu
def test_cuda_jax(jax):
    logits, labels = jax.numpy.asarray(LOGITS), jax.numpy.asarray(LABELS)
    gradient = jax.numpy.zeros_like(logits)
    result = xentcli.loss(logits, labels, output=True, backprop=gradient)
    check(result, np.asarray(jax.numpy.from_dlpack(result.output)), np.asarray(gradient))
    with pytest.raises(xentcli.XentError, match="backprop is read-only"):
        xentcli.loss(logits, labels, backprop=gradient)  # JAX would go on showing its copy on the host


def test_cuda_work_on_cupy_s_stream_comes_first(cupy, request):
    # A real GPU must be kept busy. The emulator runs nothing until it has to.
    size = 100 if request.config.getoption("cuda") == "emulator" else 1 << 26
    update, output = cupy.asarray(np.zeros(size, "f4")), cupy.empty(size, "f4")
    xentcli.update(update, update, op="add", output=output)  # so that no build delays the next
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(200):
            update += 1
        xentcli.update(update, update, op="add", output=output)
        assert (output.get() == 400).all()


@pytest.mark.real_gpu
def test_cuda_work_on_torch_s_stream_comes_first(torch):
    update, output = torch.zeros(2, 1 << 26, device="cuda")
    xentcli.update(update, update, op="add", output=output)  # so that no build delays the next
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(200):
            update += 1
        xentcli.update(update, update, op="add", output=output)
        assert float(output.min()) == 400


@pytest.mark.real_gpu
def test_cuda_work_that_jax_has_queued_comes_first(jax):
    count = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: jax.numpy.floor(y) + 1, x))
    for _ in range(2):
        counted = count(jax.numpy.zeros(1 << 26))
        assert float(xentcli.update(counted, counted, op="add", output=True).output.min()) == 400
