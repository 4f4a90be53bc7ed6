"""What is missing, or runs out, gives one message with the remedy."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from backends.device.blocks import assert_close, random_block, run

from xentcli.backends import open_backend
from xentcli.backends.device import sycl
from xentcli.backends.device.backend import DeviceBackend
from xentcli.backends.terms import Terms
from xentcli.dtypes import FLOAT32, FLOAT64
from xentcli.errors import XentError


def detail_of(backend: str, setup: str = "", **environment: str) -> str:
    """What a new process says of the backend."""
    script = f"""
import sys
{setup}
from xentcli.backends.device.{backend} import describe
from xentcli.errors import XentError
try:
    print(describe())
except XentError as error:
    print("unavailable:", error)
"""
    inherited = {name: value for name, value in os.environ.items() if name != "OCL_ICD_FILENAMES"}
    root = Path(sycl.__file__).parents[3]
    return subprocess.check_output(
        [sys.executable, "-c", script], env=inherited | environment, cwd=root, text=True
    )


@pytest.mark.parametrize(
    ("backend", "package", "extra"), [("cuda", "cupy", "cuda13"), ("sycl", "dpctl", "sycl")]
)
def test_a_missing_package_names_the_extra(backend, package, extra):
    detail = detail_of(backend, f"sys.modules['{package}'] = None")
    assert detail.startswith("unavailable:")
    assert f"pip install '.[{extra}]'" in detail
    assert detail.count("\n") == 1


def test_no_cuda_device_or_driver():
    pytest.importorskip("cupy")
    detail = detail_of("cuda", CUDA_VISIBLE_DEVICES="")
    assert detail.startswith("unavailable: the cuda backend found no GPU")
    assert "--backend cpu" in detail


@pytest.mark.usefixtures("new_sycl_device")
def test_no_sycl_device():
    detail = detail_of("sycl", ONEAPI_DEVICE_SELECTOR="!opencl:*")
    assert detail.startswith("unavailable: the sycl backend found no OpenCL device")


@pytest.mark.usefixtures("new_sycl_device")
def test_the_cpu_device_needs_no_variable_set():
    assert "(CPU)" in detail_of("sycl")


@pytest.mark.usefixtures("new_sycl_device")
def test_other_opencl_drivers_stay_registered(monkeypatch):
    monkeypatch.setenv("OCL_ICD_FILENAMES", "libgpu.so")
    sycl.register_cpu_driver()
    sycl.register_cpu_driver()
    names = [Path(name).name for name in os.environ["OCL_ICD_FILENAMES"].split(os.pathsep)]
    assert names == ["libgpu.so", "libintelocl.so"]


@pytest.mark.parametrize("index", [-1, 99])
def test_a_bad_device_lists_the_good_ones(device_backend, request, index):
    with pytest.raises(XentError, match=f"no device {index}; give --device one of 0: ") as failure:
        open_backend(request.node.callspec.params["device_backend"], index)
    assert device_backend.device in str(failure.value)


def test_running_out_of_device_memory(device_backend):
    with pytest.raises(XentError, match=r"no room for a buffer of 1,073,741,824\.0 MiB; lower --memory"):
        device_backend.empty((1 << 48,), FLOAT32)


class TestWithoutFloat64:
    @pytest.fixture(scope="class")
    @staticmethod
    def single(new_sycl_device):
        return DeviceBackend(new_sycl_device(has_float64=False))

    def test_float32_logits_work_with_float64_labels_and_weights(self, single, reference):
        block = random_block("loss", (40, 100, 1))
        one_hot = (np.arange(100)[:, None] == block.labels[:, None]).astype(FLOAT64)
        block = block._replace(other=one_hot, labels=None, weights=np.arange(40.0)[:, None] / 7)
        block = block._replace(math=block.math._replace(target="dense"))
        assert_close(run(single, block), run(reference, block))

    def test_float64_logits_are_refused(self, single):
        with pytest.raises(XentError, match=r"has no float64.*--backend cpu"):
            run(single, random_block("softmax", (2, 3, 1), FLOAT64))

    def test_a_float64_update_is_refused(self, single):
        with pytest.raises(XentError, match="has no float64"):
            single.update(Terms(FLOAT64, [np.ones(3)], [1]), np.ones(3, FLOAT32))
