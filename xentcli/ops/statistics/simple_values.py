"""The simplest values that a statistic can keep."""

from typing import NamedTuple


class Sum(NamedTuple):
    value: float

    def plus(self, other: "Sum") -> "Sum":
        return Sum(self.value + other.value)

    def to_json(self) -> float:
        return self.value
