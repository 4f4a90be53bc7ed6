"""What blocks return: numbers, text, lists, dicts with text keys, named tuples and arrays, nested freely."""

import zlib
from typing import Any

import numpy as np


def added(earlier: Any, later: Any) -> Any:
    """Adds two results: with `plus` if they have it, else item by item. It may change `earlier`."""
    if hasattr(earlier, "plus"):
        return earlier.plus(later)
    if isinstance(earlier, dict):
        for key, value in later.items():
            earlier[key] = added(earlier[key], value) if key in earlier else value
        return earlier
    if isinstance(earlier, tuple):
        return type(earlier)(*map(added, earlier, later))
    if isinstance(earlier, np.ndarray):
        with np.errstate(all="ignore"):
            return np.add(earlier, later, out=earlier)
    return later if earlier is None else earlier + later


def to_journal(result: Any) -> dict[str, Any]:
    """Copies a result into a `result` that JSON can hold, and the bytes of its `arrays`."""
    arrays: list[bytes] = []
    return {"result": _to_journal(result, arrays), "arrays": arrays}


def _to_journal(value: Any, arrays: list[bytes]) -> Any:
    if isinstance(value, np.ndarray):
        # Dense floats compress slowly and by only a tenth.
        is_dense = value.dtype.kind == "f" and 2 * np.count_nonzero(value) > value.size
        arrays.append(zlib.compress(value.ravel().data, level=0 if is_dense else 1))
        return {"@array": len(arrays) - 1, "dtype": value.dtype.str, "shape": value.shape}
    if hasattr(value, "_asdict"):
        value = {"@tuple": type(value).__name__} | value._asdict()
    if isinstance(value, dict):
        return {key: _to_journal(each, arrays) for key, each in value.items()}
    return [_to_journal(each, arrays) for each in value] if isinstance(value, list | tuple) else value


def from_journal(entry: dict[str, Any]) -> Any:
    """The inverse of `to_journal`, except that plain tuples come back as lists."""
    # The pass has already imported its named tuples, and no two in xent share a name.
    kinds = {kind.__name__: kind for kind in tuple.__subclasses__() if kind.__module__.startswith("xentcli.")}
    return _from_journal(entry["result"], entry["arrays"], kinds)


def _from_journal(stored: Any, arrays: list[bytes], kinds: dict[str, Any]) -> Any:
    if isinstance(stored, list):
        return [_from_journal(each, arrays, kinds) for each in stored]
    if not isinstance(stored, dict):
        return stored
    if "@array" in stored:
        data = bytearray(zlib.decompress(arrays[stored["@array"]]))
        return np.frombuffer(data, stored["dtype"]).reshape(stored["shape"])
    fields = {key: _from_journal(each, arrays, kinds) for key, each in stored.items() if key != "@tuple"}
    return kinds[stored["@tuple"]](**fields) if "@tuple" in stored else fields
