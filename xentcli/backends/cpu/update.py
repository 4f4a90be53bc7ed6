"""Hands weighted terms to the compiled core; core/update/binding.h receives them."""

from typing import Any

from xentcli.backends.cpu.rows import TYPES
from xentcli.backends.terms import Terms, UpdateCounts
from xentcli.dtypes import Array, is_float


def _typed(array: Array | None) -> tuple[Array | None, int]:
    return array, 0 if array is None else TYPES[array.dtype]


def sum_terms(core: Any, build: int, terms: Terms, output: Array) -> UpdateCounts:
    if not is_float(output.dtype):
        from xentcli.backends.numpy.update import update_integers

        return update_integers(terms, output)
    formula = (TYPES[terms.real], terms.relative, terms.compensated, terms.last, terms.divisor)
    weighted = list(zip(map(_typed, terms.values), terms.split_weights(), strict=True))
    arrays = (len(terms.values[0]), weighted, _typed(terms.base), terms.earlier, _typed(output))
    return UpdateCounts(*core.update(build, (*formula, *arrays)))
