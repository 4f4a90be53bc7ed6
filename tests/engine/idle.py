"""Work of any number of blocks that touches no storage. Workers import it."""

from typing import NamedTuple

from xentcli.engine.work import Work


class Sum(NamedTuple):
    total: int = 0

    def plus(self, other):
        return Sum(self.total + other.total)


class Idle(Work):
    def __init__(self, blocks):
        self.blocks, self.input_bytes = blocks, blocks << 20

    def compute(self, number, space):
        return Sum(number)

    def partial(self, stored=None):
        return Sum()
