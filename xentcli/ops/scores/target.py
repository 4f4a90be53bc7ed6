"""What logits are scored against. Each kind says what the kernels need of it for a band."""

from typing import ClassVar

from xentcli.backends import schema
from xentcli.backends.protocol import Rows
from xentcli.ops.logits.provider import Provider
from xentcli.ops.rows.band import Band
from xentcli.stores.protocol import Source


class Target:
    """This base class is no target at all, as for a softmax."""

    kind: ClassVar[schema.Target] = "none"
    # Gives the tile that goes with each tile of logits.
    provider: Provider | None = None
    # Tensors with a few values for each row that `read` reads, and the memory that it takes for a row.
    sources: tuple[Source, ...] = ()
    row_bytes = 0
    # How many classes it lists for each row.
    listed = 0

    def read(self, band: Band, rows: Rows) -> None:
        """Adds to `rows` what the kernels need beside tiles, labels and weights."""


class SparseLabels(Target):
    """The class of each row, which the band holds already."""

    kind = "sparse"


class DenseLabels(Target):
    kind = "dense"
    provider: Provider

    def __init__(self, labels: Provider) -> None:
        self.provider = labels


class Reference(Target):
    """Another model's logits."""

    kind = "reference"
    provider: Provider

    def __init__(self, logits: Provider) -> None:
        self.provider = logits
