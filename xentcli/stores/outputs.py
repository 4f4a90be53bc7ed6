"""Chooses an output's format from its name, and checks what it would replace."""

import os
from collections.abc import Iterable

from xentcli.errors import BadInputError, UsageError, XentError
from xentcli.stores.formats.table import (
    FORMATS,
    MODEL_FOLDER,
    PICKLES,
    ZARR,
    Format,
    file_format,
    folder_format,
)
from xentcli.stores.paths import absolute, ancestors, contains, is_url, is_zarr_folder, suffix
from xentcli.stores.protocol import Container, Layout, Output, OutputSpec, Wanted


def _lies_in_zarr(name: str, path: str) -> bool:
    if is_url(path) or suffix(name) == ".zarr" or is_zarr_folder(path):
        return True
    if file_format(name):
        return False
    return any(suffix(folder) == ".zarr" or is_zarr_folder(folder) for folder in ancestors(path))


def _output_format(spec: OutputSpec) -> Format:
    name, by_suffix = spec.name, file_format(spec.name)
    if is_url(name) and by_suffix:
        raise UsageError(f"{name}: only Zarr is written to a URL; end the name in .zarr")
    is_zarr = _lies_in_zarr(name, spec.path)
    whole = spec.whole_origin
    if whole and whole.path and not is_url(whole.path) and folder_format(whole.path) is MODEL_FOLDER:
        names_another = is_zarr or by_suffix or suffix(name) in PICKLES
        if spec.layout.in_place or not names_another:
            return MODEL_FOLDER
    if is_zarr:
        return ZARR
    if by_suffix and by_suffix.writer:
        return by_suffix
    if any(suffix(folder) == ".safetensors" for folder in ancestors(spec.path)):
        raise UsageError(f"{name}: a safetensors file is written whole; drop the member's name")
    endings = ", ".join(each.suffixes[0] for each in FORMATS if each.suffixes and each.writer)
    raise UsageError(f"{name} names no format that can be written; end it in {endings} or .zarr")


def plan_output(
    name: str, role: str, wanted: dict[str, Wanted], layout: Layout, origin: Container | None = None
) -> Output:
    """Plans an output without writing. `origin` is the container, if any, whose members it rewrites."""
    spec = OutputSpec(name, absolute(name), role, wanted, layout, origin)
    chosen = _output_format(spec)
    for tensor in wanted.values():
        # Only Zarr can copy the files of an array that it cannot decode.
        if tensor.like.refusal and not (chosen is ZARR and tensor.like.zarr):
            raise BadInputError(tensor.like.refusal)
    output = chosen.plan(spec)
    for like in (tensor.like for tensor in wanted.values() if tensor.kept and tensor.like.packing):
        # The packing attributes are kept only in Zarr of the input's own version.
        if not (like.zarr and like.zarr.format == output.format):
            output.doubts += (f"{like.name} {like.packing}, which {name} would not say; save it unpacked",)
    if len(wanted) == 1:
        output.sinks = dict(zip(wanted, output.sinks.values(), strict=False))
    return output


def _identities(path: str) -> set[str]:
    """The path, and also its target if it is a symbolic link."""
    if is_url(path):
        return {path.removeprefix("file://")}
    return {path, os.path.realpath(path)} if os.path.islink(path) else {path}


def check_distinct(outputs: list[tuple[str, str]], inputs: Iterable[str]) -> None:
    """No output, given as its path and name, may be, hold or lie in an input or another output."""
    claimed = {identity: "an input" for path in (inputs if outputs else ()) for identity in _identities(path)}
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
    if (found := file_format(path)) and not found.writer and os.path.isfile(path):
        raise UsageError(f"{name}: --in-place cannot write {found.title}; use -o with another format")
    inside = (os.path.join(top, entry) for top, folders, files in os.walk(path) for entry in folders + files)
    if link := next(filter(os.path.islink, (path, *inside)), None):
        shown = name + link.removeprefix(path) if contains(path, link) else link
        raise UsageError(f"{shown} is a symbolic link, which --in-place does not replace or follow; use -o")
