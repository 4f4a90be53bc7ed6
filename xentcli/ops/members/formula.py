"""What is computed for each member, as weighted terms over the inputs. PARAMS is input 0."""

from collections.abc import Sequence
from typing import NamedTuple


class Words(NamedTuple):
    """How messages speak of a formula."""

    # What is added to input 0, and what scales it.
    change: str = "update"
    factor: str = "a scale"
    # For a change that rounds away.
    remedy: str = "a wider --dtype or a larger --scale"


class Formula(NamedTuple):
    # One of update's, or "merge".
    op: str
    # The inputs that are summed, each with its weight.
    terms: tuple[tuple[int, float], ...]
    # The sum is added to input 0.
    on_base: bool = False
    # Of every weight.
    divisor: int = 1
    # Sums are float64, and compensated for a float64 output. Otherwise they are float32 where that holds all.
    wide_sums: bool = False
    # A member that some input lacks is an error, and not merely kept.
    needs_every_member: bool = False
    words: Words = Words()

    @property
    def mixes(self) -> bool:
        """The result lies among the inputs, so each term is the way from the base to an input."""
        return self.op in ("lerp", "merge")

    @property
    def is_scaled(self) -> bool:
        """Integers cannot take part."""
        return self.mixes or abs(self.terms[0][1]) != 1 or (self.terms[0][1] < 0) != (self.op == "sub")

    @property
    def copied(self) -> int | None:
        """The input that is the result, if one is."""
        (position, weight), *others = self.terms
        return None if others or self.on_base or weight != self.divisor else position


def update_formula(op: str, scale: float) -> Formula:
    if op == "lerp" and scale in (0, 1):
        # The ends are the inputs themselves, which arithmetic would miss beside large or infinite values.
        return Formula(op, ((int(scale), 1.0),))
    return Formula(op, ((1, -scale if op == "sub" else scale),), on_base=op != "assign")


def merge_formula(weights: Sequence[float] | None, count: int, has_base: bool) -> Formula:
    """Without weights, the mean of `count` inputs. An input of weight 0 is not read."""
    divisor = count if weights is None else 1
    terms = tuple((has_base + i, weight) for i, weight in enumerate(weights or [1.0] * count) if weight)
    if not terms or (len(terms) == 1 and terms[0][1] == divisor):
        terms, has_base, divisor = ((terms[0][0] if terms else 0, 1.0),), False, 1
    words = Words("merged change", "weights", "a wider --dtype")
    return Formula("merge", terms, has_base, divisor, wide_sums=True, needs_every_member=True, words=words)
