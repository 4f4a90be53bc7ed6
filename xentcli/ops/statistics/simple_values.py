"""The simplest values that a statistic can keep."""

from typing import NamedTuple


class Sum(NamedTuple):
    value: float

    def plus(self, other: "Sum") -> "Sum":
        return Sum(self.value + other.value)

    def to_json(self) -> float:
        return self.value


class Flags(NamedTuple):
    """Bits, each of which stays set once any band has set it."""

    bits: int

    def plus(self, other: "Flags") -> "Flags":
        return Flags(self.bits | other.bits)

    def to_json(self) -> int:
        return self.bits
