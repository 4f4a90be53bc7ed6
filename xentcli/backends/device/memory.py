"""What can be done with the arrays of one device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xentcli.backends.device import elementwise, summaries
from xentcli.backends.device.channel import Channels
from xentcli.backends.device.copying import COPY, can_convert, copy_launches
from xentcli.backends.exact_sums import Key
from xentcli.device_array import DeviceArray, Moments
from xentcli.dtypes import Array, widen


class DeviceMemory(Channels):
    def assign(self, target: DeviceArray, source: Array) -> None:
        if source.shape != target.shape:
            raise ValueError(f"cannot copy shape {source.shape} into shape {target.shape}")
        if not target.size:
            return
        if isinstance(source, DeviceArray) and can_convert(self.device, source.dtype, target.dtype):
            with self.lend() as work:
                work.adopt(source)
                work.adopt(target)
                for grid, argument in copy_launches(self.device, target, source):
                    work.run(COPY, grid, argument)
            return
        values = np.asarray(source, order="C")
        values = values if values.dtype == target.dtype else widen(values, target.dtype)
        landing = target if target.flags.c_contiguous else self.empty(target.shape, target.dtype)
        with self.lend() as work:
            work.upload(work.adopt(landing), values)
        if landing is not target:
            self.assign(target, landing)

    def fetch(self, source: DeviceArray) -> Array:
        values = np.empty(source.shape, source.dtype)
        if values.size:
            source = source if source.flags.c_contiguous else source.copy()
            with self.lend() as work:
                work.download(values, work.adopt(source))
        return values

    def apply(self, function: np.ufunc, operands: Sequence[Any]) -> DeviceArray | None:
        return elementwise.apply(self, function, operands)

    def count_true(self, flags: DeviceArray) -> int:
        if not (flags.size and self.device.has_float64):
            return int(np.count_nonzero(self.fetch(flags)))
        return int(summaries.sum_by_key(self, [Key(flags.reshape(-1), 2)], None)[1, 0])

    def moments(self, values: DeviceArray, live: int) -> Moments | None:
        return summaries.moments(self, values, live) if self.device.has_float64 else None
