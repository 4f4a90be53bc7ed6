"""A pass of any number of blocks that touches no storage. Workers import it."""

from xentcli.engine.plan import Grid, Grids
from xentcli.engine.work import Pass


class Idle(Pass):
    def __init__(self, blocks):
        self.grids, self.input_bytes = Grids([Grid((blocks,), (1,))]), blocks << 20

    def compute(self, number, space):
        return number
