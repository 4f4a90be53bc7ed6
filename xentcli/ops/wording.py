"""Small helpers for summaries and messages."""

import math


def finite(value: float) -> float | None:
    """JSON has no NaN or infinity, so the summary has null for both."""
    return float(value) if math.isfinite(value) else None


def counted(count: float, noun: str) -> str:
    return f"{int(count):,} {noun}{'' if count == 1 else 's'}"


def overflow_warning(count: float) -> str:
    return f"{counted(count, 'finite value')} overflowed the output's dtype; use a wider --dtype"
