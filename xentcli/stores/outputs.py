"""From an output's name to its format, and what it may not replace."""

import os
from collections.abc import Iterable

from xentcli.errors import UsageError, XentError
from xentcli.stores.inputs import FILE_FORMATS, PICKLES, require_numbers
from xentcli.stores.paths import absolute, ancestors, contains, is_url, is_zarr_folder, suffix
from xentcli.stores.protocol import Container, Layout, Output, Wanted


def _is_zarr(name: str, path: str) -> bool:
    if is_url(path) or suffix(name) == ".zarr" or is_zarr_folder(path):
        return True
    if suffix(name) in FILE_FORMATS:
        return False
    return any(suffix(folder) == ".zarr" or is_zarr_folder(folder) for folder in ancestors(path))


def _unwrapped(wanted: dict[str, Wanted]) -> dict[str, Wanted]:
    return {"": next(iter(wanted.values()))} if len(wanted) == 1 else wanted


def plan_output(
    name: str, role: str, wanted: dict[str, Wanted], layout: Layout, origin: Container | None = None
) -> Output:
    """Touches nothing. `origin` is the container whose members are written anew, if any."""
    from_folder = origin is not None and origin.selected is None and hasattr(origin, "shards")
    path = absolute(name)
    output: Output
    if is_url(name) and suffix(name) in FILE_FORMATS:
        raise UsageError(f"{name}: only Zarr is written to a URL; end the name in .zarr")
    if from_folder and (
        layout.in_place or not (_is_zarr(name, path) or suffix(name) in (*FILE_FORMATS, *PICKLES))
    ):
        from xentcli.stores.formats.model_folder import ModelFolder, ModelFolderOutput

        assert isinstance(origin, ModelFolder)
        output = ModelFolderOutput(name, wanted, origin)
    elif _is_zarr(name, path):
        from xentcli.stores.formats.zarr.output import ZarrOutput

        whole = origin if origin is not None and origin.selected is None else None
        output = ZarrOutput(
            name, path, wanted if getattr(whole, "groups", None) else _unwrapped(wanted), whole, layout
        )
    elif suffix(name) == ".safetensors":
        from xentcli.stores.formats.safetensors import SafetensorsOutput

        output = SafetensorsOutput(name, wanted, role, getattr(origin, "metadata", None))
    elif suffix(name) == ".npy":
        from xentcli.stores.formats.npy import NpyOutput

        if len(wanted) != 1:
            raise UsageError(f"{name} can hold one array, not {len(wanted)}; write .safetensors or .zarr")
        (tensor,) = wanted.values()
        require_numbers(tensor.like)
        output = NpyOutput(name, tensor, layout.in_place)
    elif any(suffix(folder) == ".safetensors" for folder in ancestors(path)):
        raise UsageError(f"{name}: a safetensors file is written whole; drop the member's name")
    else:
        raise UsageError(f"{name} names no format that can be written; end it in .npy, .zarr or .safetensors")
    if len(wanted) == 1:
        output.sinks = dict(zip(wanted, output.sinks.values(), strict=False))
    return output


def _identities(path: str) -> set[str]:
    """A path as publishing sees it, and with its last link followed too."""
    return {path.removeprefix("file://")} if is_url(path) else {path, os.path.realpath(path)}


def check_distinct(outputs: list[tuple[str, str]], inputs: Iterable[str]) -> None:
    """No output, given as its path and name, may be, hold or lie in an input or another output."""
    claimed = {identity: "an input" for path in inputs for identity in _identities(path)}
    holders = {folder: "an input" for path in claimed for folder in ancestors(path)}
    for path, name in outputs:
        for identity in _identities(path):
            inside = next((claimed[folder] for folder in ancestors(identity) if folder in claimed), None)
            if clash := claimed.get(identity):
                hint = ", or for update use --in-place" if clash == "an input" else ""
                raise XentError(f"{name} is also {clash}; write to another path{hint}")
            if clash := holders.get(identity) or inside:
                raise XentError(f"{name} {'lies in' if inside else 'holds'} {clash}; write to another path")
        for identity in _identities(path):
            claimed[identity] = "another output"
            holders |= dict.fromkeys(ancestors(identity), "another output")


def check_rewritable(container: Container) -> None:
    """Refuse what `--in-place` cannot replace."""
    name, path = container.name, container.path
    assert path is not None
    if is_url(path):
        raise UsageError(f"{name}: --in-place cannot be atomic on an object store; use -o")
    if suffix(path) == ".npz" and os.path.isfile(path):
        raise UsageError(f"{name}: --in-place cannot write .npz; use -o with another format")
    inside = (os.path.join(top, entry) for top, folders, files in os.walk(path) for entry in folders + files)
    if link := next(filter(os.path.islink, (path, *inside)), None):
        shown = name + link.removeprefix(path) if contains(path, link) else link
        raise UsageError(f"{shown} is a symbolic link, which --in-place does not replace or follow; use -o")
