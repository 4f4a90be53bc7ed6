"""The little that shared code does with an array that may lie on the host or on a device."""

import numpy as np

from xentcli.device_array import DeviceArray
from xentcli.dtypes import Array

# The host deals with fewer values than this in the time that a few launches would take.
LEAST_KEPT_ON_DEVICE = 1 << 15


def on_device(array: Array) -> bool:
    return isinstance(array, DeviceArray)


def to_host(array: Array) -> Array:
    return array.memory.fetch(array) if on_device(array) else array


def stays_on_device(array: Array) -> bool:
    return on_device(array) and array.size >= LEAST_KEPT_ON_DEVICE


def at_hand(array: Array) -> Array:
    """Where a little arithmetic on it costs least. The result may be either kind of array."""
    return array if stays_on_device(array) else to_host(array)


def count_true(flags: Array) -> int:
    return int(flags.memory.count_true(flags) if on_device(flags) else np.count_nonzero(flags))
