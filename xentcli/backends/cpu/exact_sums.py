"""Counts and exact sums by key, in the compiled core."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from xentcli.backends.exact_sums import Key, table_width
from xentcli.dtypes import BYTE, INT32, INT64, Array

NO_KEY = (None, 0, 1)


def sum_by_key(core: Any, keys: Sequence[Key], values: Array | None) -> Array:
    arrays = [
        key.array if key.array.dtype in (BYTE, INT32) else key.array.astype(INT64, copy=False) for key in keys
    ]
    described = [(array, array.itemsize, key.size) for array, key in zip(arrays, keys, strict=True)]
    first, second, *_ = *described, NO_KEY, NO_KEY
    table = np.zeros(
        (prod(key.size for key in keys), table_width(None if values is None else values.dtype)), INT64
    )
    rows, itemsize = (len(arrays[0]), 0) if values is None else (len(values), values.itemsize)
    core.sum_by_key(rows, first, second, (values, itemsize), (table, table.shape[1]))
    return table
