"""What update and merge compute: a formula of weighted terms, and the members that it is applied to.

The inputs are numbered. Input 0 is PARAMS, or for merge the base or else the first input.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from xentcli.stores.protocol import Sink, Source


class Formula(NamedTuple):
    # An --op of update, or "merge".
    op: str
    # The inputs that are summed, each with its weight.
    terms: tuple[tuple[int, float], ...]
    # The sum is added to input 0.
    on_base: bool = False
    # Divides the sum, since no float weight is exactly 1 / 3.
    divisor: int = 1

    @property
    def is_merge(self) -> bool:
        """A merge needs each member in every input, and sums in float64 whatever the dtypes."""
        return self.op == "merge"

    @property
    def read(self) -> list[int]:
        """The inputs whose values make the result."""
        return [0] * self.on_base + [position for position, _ in self.terms]

    @property
    def mixes(self) -> bool:
        """True if the result interpolates the inputs. With a base, each term is then input minus base."""
        return self.op in ("lerp", "merge")

    @property
    def is_scaled(self) -> bool:
        """True if a term has any factor besides the op's own sign, so that integers cannot take part."""
        return self.mixes or abs(self.terms[0][1]) != 1 or (self.terms[0][1] < 0) != (self.op == "sub")

    @property
    def copied(self) -> int | None:
        """The number of the input that the result is a plain copy of, or None."""
        (position, weight), *others = self.terms
        return None if others or self.on_base or weight != self.divisor else position


def update_formula(op: str, scale: float) -> Formula:
    if op == "lerp" and scale in (0, 1):
        # Copy the input at either end, since arithmetic would be inexact beside large or infinite values.
        return Formula(op, ((int(scale), 1.0),))
    return Formula(op, ((1, -scale if op == "sub" else scale),), on_base=op != "assign")


def merge_formula(weights: Sequence[float] | None, count: int, has_base: bool) -> Formula:
    """Without weights, the mean of `count` inputs. An input of weight 0 is not read."""
    divisor = count if weights is None else 1
    terms = tuple((has_base + i, weight) for i, weight in enumerate(weights or [1.0] * count) if weight)
    if not terms or (len(terms) == 1 and terms[0][1] == divisor):
        terms, has_base, divisor = ((terms[0][0] if terms else 0, 1.0),), False, 1
    return Formula("merge", terms, has_base, divisor)


class InputMembers(NamedTuple):
    """A checkpoint's members, under the names that they have in PARAMS."""

    members: Mapping[str, Source]
    # Its own names for them, where those differ.
    own_names: Mapping[str, str]

    def source(self, key: str) -> Source:
        return self.members[self.own_names.get(key, key)]

    def sources_but(self, keys: Iterable[str]) -> Iterator[Source]:
        left_out = {self.own_names.get(key, key) for key in keys}
        return (self.members[name] for name in self.members if name not in left_out)


class Member(NamedTuple):
    """One tensor of the output, and the tensors of the inputs that make it.

    Those are looked up as needed, since a source for every member of every input would fill memory.
    """

    inputs: Sequence[InputMembers]
    key: str
    sink: Sink
    # The index on the sources' axis 0 at which the sink begins.
    start: int = 0
    # It is copied from PARAMS, which is then its only input.
    is_kept: bool = False

    @classmethod
    def of_sources(cls, sources: Sequence[Source], sink: Sink, start: int = 0) -> "Member":
        return cls([InputMembers({"": source}, {}) for source in sources], "", sink, start)

    def source(self, position: int) -> Source:
        return self.inputs[position].source(self.key)

    def sources(self) -> Iterator[Source]:
        return (each.source(self.key) for each in self.inputs)

    def sources_read(self, formula: Formula) -> list[Source]:
        return list(map(self.source, [0] if self.is_kept else formula.read))
