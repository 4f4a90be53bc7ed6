"""Which row of a product each row of a band takes.

Ignored rows get no seat, so the others move up. Some BLAS kernels sum in an order that depends on the
seat: OpenBLAS's for AVX2 has one order for seats 0 to 5 of every 12, and another for 6 to 11. With such
a `period`, a row only moves to seats that equal its place in the tensor, modulo the period.
"""

from typing import NamedTuple

import numpy as np

from xentcli.backends.products.protocol import HiddenRows
from xentcli.dtypes import Array


class Seating(NamedTuple):
    # The band's row in each seat, up to the last that is taken; -1 in an empty one.
    rows: Array
    # The seat of each of the band's rows; -1 for one that is not multiplied.
    seats: Array
    # Row i has seat i, so nothing needs to be moved.
    in_order: bool


def seat(hidden: HiddenRows, period: int = 1) -> Seating:
    taken = np.arange(len(hidden.live))
    for lane in range(period) if period > 1 else ():
        here = hidden.places % period == lane
        taken[here] = lane + period * np.arange(np.count_nonzero(here))
    rows, seats = np.full(taken.max() + 1, -1), np.full(len(hidden.values), -1)
    rows[taken], seats[hidden.live] = hidden.live, taken
    return Seating(rows, seats, np.array_equal(seats, np.arange(len(seats))))


def rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step
