"""The little that shared code does with an array that may lie on the host or on a device."""

from xentcli.device_array import DeviceArray
from xentcli.dtypes import Array


def on_device(array: Array) -> bool:
    return isinstance(array, DeviceArray)


def to_host(array: Array) -> Array:
    return array.memory.fetch(array) if on_device(array) else array
