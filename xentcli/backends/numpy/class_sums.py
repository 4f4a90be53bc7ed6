"""The sums of `schema.CLASS_SUMS`, over all of a row's classes but the top one."""

from collections.abc import Callable
from typing import NamedTuple

from xentcli.dtypes import Array


class ClassSum(NamedTuple):
    # Of a class's gap below the largest logit, in nats, and of e = exp(-gap).
    term: Callable[[Array, Array], Array]
    # The sum once the largest logit has risen: of the earlier sums, the rise, and factor = exp(-rise).
    moved: Callable[[dict[str, Array], Array, Array], Array]


# Every row has this one.
REST = {"rest": ClassSum(lambda gap, e: e, lambda sums, rise, factor: factor * sums["rest"])}

CLASS_SUMS = REST | {
    "gaps": ClassSum(
        lambda gap, e: e * gap,
        lambda sums, rise, factor: factor * (sums["gaps"] + rise * sums["rest"]),
    ),
    "squared_gaps": ClassSum(
        lambda gap, e: e * gap**2,
        lambda sums, rise, factor: (
            factor * (sums["squared_gaps"] + rise * (2 * sums["gaps"] + rise * sums["rest"]))
        ),
    ),
    "squares": ClassSum(lambda gap, e: e**2, lambda sums, rise, factor: factor**2 * sums["squares"]),
}
