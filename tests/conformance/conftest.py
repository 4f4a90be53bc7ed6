"""Every test here runs on each backend, through the public API; `-k cuda` selects one."""

from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
from conformance.samples import write_zarr

import xentcli
from xentcli.backends import open_backend


@pytest.fixture(params=["numpy", "cpu-avx512", "cpu-avx2", "cpu-baseline", "sycl", "cuda"])
def backend(request, monkeypatch):
    """The backend's name, and the device that its jobs must report."""
    name, _, instruction_set = request.param.partition("-")
    try:
        opened = open_backend(name, 0)
    except xentcli.XentError as error:
        pytest.skip(str(error))
    if instruction_set:
        if instruction_set not in opened.usable:
            pytest.skip(f"this processor does not run {instruction_set}")
        # Reopening under XENT_CPU_PATH would clear the cache, and the devices' built kernels with it.
        monkeypatch.setattr(opened, "device", instruction_set)
    return SimpleNamespace(name=name, device=opened.device)


@pytest.fixture
def xent(backend):
    """The jobs, on that backend. Random masks and odd shapes test the arithmetic, so none is doubted."""

    def run(job, *inputs, **options):
        result = job(*inputs, backend=backend.name, **{"as_given": True} | options)
        assert (result.backend, result.device) == (backend.name, backend.device)
        return result

    jobs = ("softmax", "loss", "fit", "compare", "update", "merge")
    return SimpleNamespace(**{name: partial(run, getattr(xentcli, name)) for name in jobs})


@pytest.fixture
def chunked(tmp_path):
    """Stores an array as Zarr, in chunks of that shape."""
    numbers = count()
    return lambda array, chunks: write_zarr(tmp_path / f"{next(numbers)}.zarr", array, chunks)


@pytest.fixture(params=["whole", "split"])
def given(request, chunked):
    """Hands logits over as they are, or as Zarr whose chunks cut the class axis in up to three."""

    def split(array, axis=-1):
        chunks = list(array.shape)
        chunks[axis] = -(-chunks[axis] // 3)
        return chunked(array, chunks)

    return split if request.param == "split" else lambda array, axis=-1: array


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """Reports a missing backend in one line, in place of one for each test."""
    report = yield
    if report.skipped and call.when == "setup":
        report.longrepr = (__file__, 1, report.longrepr[2])
    return report
