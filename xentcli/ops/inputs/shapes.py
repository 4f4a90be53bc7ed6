"""Which shapes of labels, masks and weights go with which logits, and what to say when they do not."""

from xentcli.dtypes import dtype_name, is_real
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Shape, replaced, without
from xentcli.stores.patterns import Joined
from xentcli.stores.protocol import Source

NO_SIGMOID = "xent has no sigmoid, so store each binary logit x as the two classes [0, x]"


def is_per_row(shape: Shape, logits: Shape, axis: int) -> bool:
    return shape in (without(logits, axis), replaced(logits, axis, 1))


def is_dense(shape: Shape, logits: Shape, axis: int) -> bool:
    if len(shape) != len(logits) or shape[axis] != logits[axis]:
        return False
    return all(size in (1, full) for size, full in zip(shape, logits, strict=True))


def mismatch(source: Source, lead: str, shape: Shape, axis: int, may_be_dense: bool) -> BadInputError:
    """Builds the error for a `source` that does not fit the logits, which are named `lead`."""
    rows = without(shape, axis)
    fitting = [
        other
        for other in range(len(shape))
        if is_per_row(source.shape, shape, other) or (may_be_dense and is_dense(source.shape, shape, other))
    ]
    if fitting:
        remedy = f"--axis {fitting[0]} would fit"
    elif rows and source.shape == replaced(rows, len(rows) - 1, rows[-1] + 1):
        remedy = "give as many labels as positions, and use --shift"
    else:
        remedy = NO_SIGMOID if source.shape == (*shape, 1) else "check that they belong together"
    expected = f"{rows}" + (f", or {shape} for dense labels" if may_be_dense else "")
    return BadInputError(
        f"{source.name} has shape {source.shape}, but {lead} of shape {shape} with classes on "
        f"axis {axis} needs {expected}; {remedy}"
    )


def require_real(source: Source) -> None:
    if not is_real(source.dtype):
        raise BadInputError(
            f"{source.name} has dtype {dtype_name(source.dtype)}; save it as integers or floats"
        )


def place_of(source: Source, position: list[int]) -> tuple[str, list[int]]:
    """The file that holds a position, and the position within it."""
    if isinstance(source, Joined):
        part, start = source.locate(position[0])
        return part.name, [*(0 for _ in source.dropped), position[0] - start, *position[1:]]
    return source.name, position
