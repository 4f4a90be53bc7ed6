"""Opens inputs, given as names or arrays, as sources."""

import os
import stat
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple

from xentcli.dtypes import dtype_name, is_number
from xentcli.errors import BadInputError
from xentcli.stores.boxes import Shape
from xentcli.stores.formats.arrays import ArraySource
from xentcli.stores.formats.table import ZARR, file_format, folder_format, open_file, open_tensor_folder
from xentcli.stores.io.failures import named_failure
from xentcli.stores.io.headers import note_file
from xentcli.stores.io.scratch import restore_displaced
from xentcli.stores.paths import absolute, is_url, suffix
from xentcli.stores.patterns import WILDCARD, Joined, expand, matching
from xentcli.stores.protocol import Container, Source


class Parts(NamedTuple):
    """An input: one tensor, or the matches of a pattern."""

    name: str
    sources: list[Source]
    # What the stars matched in each part; None if this is no pattern.
    stems: list[tuple[str, ...]] | None = None
    # The leading axes of length 1 that the files have, but `sources` do not.
    dropped: Shape = ()

    @property
    def ragged(self) -> bool:
        return len({source.shape[1:] for source in self.sources}) > 1

    def unpacked(self, stand_in: int | None = None) -> "Parts":
        """Unpacks any packed parts. `stand_in` takes the place of a missing integer."""
        if not any(source.packing for source in self.sources):
            return self
        from xentcli.stores.formats.attributes import unpacked

        return _of_one_kind(self._replace(sources=[unpacked(each, stand_in) for each in self.sources]))

    def joined(self) -> Source:
        first = self.sources[0]
        if len(self.sources) == 1:
            return first
        for source in self.sources:
            if not source.shape or source.shape[1:] != first.shape[1:]:
                raise BadInputError(
                    f"{self.name}: {first.name} of shape {first.shape} and {source.name} of shape "
                    f"{source.shape} cannot be joined along axis 0; narrow the pattern"
                )
        return Joined(self.name, self.sources, self.dropped)


def listing(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def require_numbers(source: Source) -> Source:
    if source.refusal:
        raise BadInputError(source.refusal)
    if source.dtype.hasobject and not source.opaque:
        raise BadInputError(
            f"{source.name} holds pickled objects, which are never loaded; save a numeric array, "
            "or one file for each batch if their lengths differ"
        )
    if source.opaque or not is_number(source.dtype):
        kind = source.opaque or source.dtype
        raise BadInputError(f"{source.name} has dtype {kind}, which xent cannot compute with; convert it")
    return source


def _open_path(name: str, resolve: Callable[[str], str] = os.path.realpath) -> Container | None:
    """Returns None if there is no such file or folder."""
    path = absolute(name, resolve)
    if is_url(name):
        if file_format(name):
            raise BadInputError(f"{name}: only a Zarr folder is read from a URL; download the file")
        return ZARR.open(name, path)
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return _open_path(name) if restore_displaced(path) else None
    except PermissionError:
        raise
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(status.st_mode):
        return open_tensor_folder(name, path)
    if not stat.S_ISREG(status.st_mode):
        raise BadInputError(f"{name} is not a regular file; save the tensor to one")
    note_file(path, status)
    return open_file(name, path)


def _split_member(name: str, in_zarr: bool) -> tuple[str, str] | None:
    """Splits a name like `model.safetensors/weight` into the container and the member."""
    holder = name
    while holder and not os.path.exists(holder):
        holder = os.path.dirname(holder)
    if not holder or holder == name:
        return None
    member = name[len(holder) :].strip("/")
    if os.path.isdir(holder):
        # A Zarr or model folder may also hold tensor files, which are not its members.
        names_file = any(file_format(part) or suffix(part) == ".zarr" for part in member.split("/"))
        found = None if names_file else folder_format(holder)
        if found is None or (found is ZARR and not in_zarr):
            return None
    return holder, member


def is_pattern(given: Any) -> bool:
    if not isinstance(given, str) or is_url(given) or not WILDCARD.search(given):
        return False
    return not (os.path.exists(given) or restore_displaced(absolute(given)))


def open_container(given: Any, role: str, resolve: Callable[[str], str] = os.path.realpath) -> Container:
    """`given` is a name, or an array as `ops.arrays.as_array` gives it. `resolve` is as for `absolute`."""
    if not isinstance(given, str):
        return Container(role, {"": ArraySource(role, given)})
    name = given.rstrip("/") or given
    with named_failure(name):
        if container := _open_path(name, resolve):
            return container
        if not (
            (split := _split_member(name, in_zarr=True)) and (container := _open_path(split[0], resolve))
        ):
            raise BadInputError(f"{name} does not exist; check the path")
        if (selection := container.select(split[1])) is None:
            names = listing([key for key in container.members if key]) or "one unnamed array"
            raise BadInputError(f"{container.name} has no member {split[1]}; it holds {names}")
    return selection


def _lone(container: Container) -> Source:
    if (source := container.sole()) is not None:
        return require_numbers(source)
    if not (names := list(container.chosen)):
        raise BadInputError(f"{container.name} holds no arrays; check the path")
    raise BadInputError(
        f"{container.name} holds {len(names)} arrays: {listing(names)}; "
        f"name one, as in {container.name}/{names[0]}"
    )


def open_parts(given: Any, role: str) -> Parts:
    if not is_pattern(given):
        container = open_container(given, role)
        return Parts(container.name, [_lone(container)])
    if split := _split_member(given, in_zarr=False):
        members, rule = open_container(split[0], role).members, split[1]
        if rule in members:
            return Parts(given, [require_numbers(members[rule])])
        matches = matching(rule, (key for key in members if fnmatchcase(key, rule)))
        sources = [require_numbers(members[key]) for key in matches]
    else:
        # The files of a pattern lie in few folders.
        matches, resolve = expand(given), lru_cache(maxsize=8)(os.path.realpath)
        sources = [_lone(open_container(name, role, resolve)) for name in matches]
    if not sources:
        raise BadInputError(f"{given} does not exist and matches nothing; check the path")
    return _of_one_kind(Parts(given, sources, list(matches.values())))


def _of_one_kind(parts: Parts) -> Parts:
    first = parts.sources[0]
    for source in parts.sources:
        if (source.dtype, len(source.shape)) != (first.dtype, len(first.shape)):
            one, other = (f"{s.name} is {dtype_name(s.dtype)} {s.shape}" for s in (first, source))
            raise BadInputError(f"{one} but {other}; the parts of {parts.name} need one dtype and rank")
    return parts
