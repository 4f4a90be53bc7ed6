"""What tensors hold, and which backends can run."""

from collections.abc import Sequence

from xentcli.backends import describe_backends
from xentcli.dtypes import dtype_name
from xentcli.engine.job import Summary
from xentcli.errors import BadInputError
from xentcli.stores.inputs import is_pattern, open_container, open_parts, require_numbers
from xentcli.stores.patterns import expand
from xentcli.stores.protocol import Source


def _sources(name: str) -> list[tuple[str, Source]]:
    if is_pattern(name):
        try:
            parts = open_parts(name, "tensor")
        except BadInputError:
            # Containers, or parts that do not go together, are described one by one.
            if not (matches := expand(name)):
                raise
            return [entry for match in matches for entry in _sources(match)]
        apart = parts.ragged or not parts.sources[0].shape
        return [(source.name, source) for source in parts.sources] if apart else [(name, parts.joined())]
    container = open_container(name, "tensor")
    if (lone := container.members.get("")) is not None and lone.dtype.hasobject:
        require_numbers(lone)
    return [(f"{container.name}/{key}" if key else container.name, s) for key, s in container.chosen.items()]


def info(names: Sequence[str]) -> Summary:
    if not names:
        return {"backends": describe_backends()}
    tensors = [
        {
            "name": label,
            "shape": list(getattr(source, "declared_shape", source.shape)),
            "dtype": source.opaque or dtype_name(source.dtype),
            "chunks": list(source.zarr.chunks) if source.zarr and not source.opaque else None,
        }
        for name in names
        for label, source in _sources(name)
    ]
    return {"tensors": tensors}
