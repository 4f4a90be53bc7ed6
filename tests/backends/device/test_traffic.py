"""What a call costs a device, counted on the SYCL one: allocations, launches and bytes over the bus."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xentcli
from xentcli.backends import open_backend
from xentcli.backends.device import ring, sycl
from xentcli.backends.device.backend import DeviceBackend
from xentcli.backends.device.cuda import CudaDevice
from xentcli.device_array import to_host
from xentcli.dtypes import FLOAT32

ROWS, CLASSES = 200_000, 10
# Counters, and the small tables of statistics. A column of the rows would be far more.
LITTLE = 150_000


@pytest.fixture
def counted(new_sycl_device, monkeypatch):
    """Runs a call twice, and gives what the second asked of the device."""
    counts = Counter()

    def watch(owner, method, name, amount):
        real = getattr(owner, method)

        def watched(self, *arguments):
            counts[name] += amount(*arguments)
            return real(self, *arguments)

        monkeypatch.setattr(owner, method, watched)

    watch(sycl.SyclQueue, "upload", "moved", lambda address, source: source.nbytes)
    watch(sycl.SyclQueue, "download", "moved", lambda target, address: target.nbytes)
    watch(sycl.SyclQueue, "launch", "launches", lambda *_: 1)
    watch(sycl.SyclDevice, "allocate", "allocated", lambda nbytes: nbytes)

    def run(call, *inputs, **options):
        call(*inputs, **options)
        counts.clear()
        call(*inputs, **options)
        return counts.copy()

    return run


@pytest.fixture(scope="module")
def arrays(new_sycl_device):
    """Two of logits, one to fill, and labels of which some are ignored."""
    random, place = np.random.default_rng(0), open_backend("sycl", 0).place
    labels = np.where(random.random(ROWS) < 0.1, -100, random.integers(CLASSES, size=ROWS))
    return *(place(random.standard_normal((ROWS, CLASSES), FLOAT32)) for _ in range(3)), place(labels)


def test_sycl_calls_on_device_arrays_allocate_nothing_and_launch_once_or_twice(counted, arrays):
    logits, other, output, labels = arrays
    for launches, cost in [
        (1, counted(xentcli.softmax, logits, output=output)),
        (2, counted(xentcli.loss, logits, labels, backprop=output)),
        (1, counted(xentcli.update, logits, other, op="lerp", scale=0.5, output=output)),
    ]:
        assert (cost["launches"], cost["allocated"]) == (launches, 0)
        assert cost["moved"] < LITTLE / 4


def test_sycl_little_of_a_row_travels_to_the_host(counted, arrays):
    logits, other, output, labels = arrays
    mask, figures = labels != 3, {"per_class": True, "calibration": True, "write": {"confusion": True}}
    for bytes_per_row, cost in [
        (0, counted(xentcli.softmax, logits, top_k=3, output=True, indices=True)),
        (0, counted(xentcli.loss, logits, labels, mask=mask, backprop=output, reduction="mean")),
        (0, counted(xentcli.loss, logits, labels, **figures)),
        (1, counted(xentcli.loss, logits, labels, top_k=2)),
        (1, counted(xentcli.loss, logits, labels, backprop=output, reduction="mean")),
        (1, counted(xentcli.loss, logits, labels, mask=mask.astype(np.int64))),
        (1, counted(xentcli.loss, logits, labels, sample_weights=mask.astype(FLOAT32))),
        (16, counted(xentcli.loss, logits.reshape(100, -1, CLASSES), labels.reshape(100, -1), shift=True)),
        # Each row's KL, for the quantiles, and whether it counts.
        (5, counted(xentcli.compare, logits, other, labels=labels)),
    ]:
        assert cost["moved"] < LITTLE + bytes_per_row * ROWS


def test_large_copies_share_one_bounded_ring(gpu, monkeypatch):
    import cupy

    pinned, pin = [], cupy.cuda.PinnedMemory
    monkeypatch.setattr(
        cupy.cuda, "PinnedMemory", lambda size, flags: pinned.append(size) or pin(size, flags)
    )
    monkeypatch.setattr(ring, "PIECE_BYTES", 1 << 16)
    backend = DeviceBackend(CudaDevice(0))

    def round_trip(seed):
        values = np.random.default_rng(seed).integers(1 << 16, size=150_001 + seed, dtype=np.uint16)
        np.testing.assert_array_equal(to_host(backend.place(values)), values)

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(round_trip, range(40)))
    assert 0 < sum(pinned) <= ring.PIECES * ring.PIECE_BYTES
