import pytest

from xentcli.backends import open_backend
from xentcli.backends.device import nvrtc, sycl
from xentcli.backends.device.backend import DeviceBackend
from xentcli.errors import XentError


def _open_or_skip(name):
    try:
        return open_backend(name, 0)
    except XentError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def reference():
    return open_backend("numpy")


@pytest.fixture(scope="session")
def gpu():
    return _open_or_skip("cuda")


@pytest.fixture(scope="session", params=["sycl", "cuda"])
def device_backend(request):
    return _open_or_skip(request.param)


@pytest.fixture(scope="session")
def new_sycl_device():
    """Makes the SYCL CPU device afresh, with other limits."""
    _open_or_skip("sycl")
    processors = [device for device in sycl.usable_devices() if device.is_cpu]
    if not processors:
        pytest.skip("there is no SYCL CPU device")

    def new(**limits):
        device = sycl.SyclDevice(processors[0])
        for name, limit in limits.items():
            assert hasattr(device, name)
            setattr(device, name, limit)
        return device

    return new


@pytest.fixture(scope="session")
def gpu_layout(new_sycl_device):
    """The SYCL CPU device with the warps, groups, shared memory and hot variants of an H100."""
    return DeviceBackend(
        new_sycl_device(
            sub_group=nvrtc.WARP, max_threads=nvrtc.MAX_THREADS, max_shared_bytes=227 << 10, specialises=True
        )
    )
