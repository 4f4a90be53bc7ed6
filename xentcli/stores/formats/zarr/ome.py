"""OME-Zarr 0.4 and 0.5: a group whose attributes list an image's axes and its levels, finest first."""

import math
from typing import NamedTuple

from xentcli.errors import BadInputError
from xentcli.stores.formats.zarr.nodes import Document, Node, new_group

# Each version goes with one Zarr format.
VERSIONS = {2: "0.4", 3: "0.5"}
RANKS = range(2, 6)
AXIS_TYPES = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}
ONLY_LEVEL = "0"


class Level(NamedTuple):
    """What an image's metadata says of one of its arrays."""

    axes: list[Document]
    # A scale and perhaps a translation: the level's own, then those of the whole image if it has any.
    own: list[Document]
    shared: list[Document]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(axis["name"] for axis in self.axes)

    @property
    def types(self) -> list[str | None]:
        return [axis.get("type") or AXIS_TYPES.get(axis["name"]) for axis in self.axes]

    def on_axes(self, kept: tuple[int, ...]) -> "Level":
        own, shared = (
            [{"type": (kind := each["type"]), kind: [each[kind][axis] for axis in kept]} for each in listed]
            for listed in (self.own, self.shared)
        )
        return Level([self.axes[axis] for axis in kept], own, shared)


def unit_level(names: tuple[str | None, ...]) -> Level | None:
    """Makes a level of scale 1 for a plain array, if its axes are named and ordered as an image's."""
    if list(names) != [name for name in AXIS_TYPES if name in names]:
        return None
    axes = [{"name": name, "type": AXIS_TYPES[str(name)]} for name in names]
    return Level(axes, [{"type": "scale", "scale": [1.0] * len(names)}], [])


def _invalid(name: str, cause: str) -> BadInputError:
    return BadInputError(
        f"{name} has invalid OME-Zarr metadata ({cause}); correct it, or name a level's array"
    )


class Image(NamedTuple):
    name: str
    # The levels are keyed by path, finest first.
    levels: dict[str, Level]

    def level(self, path: str, rank: int) -> Level:
        if len((level := self.levels[path]).axes) != rank:
            raise _invalid(self.name, f"{len(level.axes)} axes for level {path}, which has {rank}")
        return level


def _transformations(listed: list[Document], rank: int) -> list[Document]:
    listed = [each for each in listed if each["type"] != "identity"]
    if [each["type"] for each in listed] not in ([], ["scale"], ["scale", "translation"]):
        raise ValueError("transformations other than a scale and then a translation")
    for each in listed:
        numbers = each[each["type"]]
        if len(numbers) != rank or not all(type(n) in (int, float) and math.isfinite(n) for n in numbers):
            raise ValueError(f"a {each['type']} that is not {rank} numbers")
    return listed


def _levels(multiscale: Document) -> dict[str, Level]:
    axes = [axis | {"name": axis["name"]} for axis in multiscale["axes"]]
    if len({axis["name"] for axis in axes if isinstance(axis["name"], str)}) != len(axes):
        raise ValueError("axes without a name of their own")
    shared = _transformations(multiscale.get("coordinateTransformations") or [], len(axes))
    levels = {}
    for dataset in multiscale["datasets"]:
        if not (own := _transformations(dataset["coordinateTransformations"], len(axes))):
            raise ValueError("a level without a scale")
        levels[dataset["path"].strip("/")] = Level(axes, own, shared)
    if not levels:
        raise ValueError("no levels")
    return levels


def _ome_part(attributes: Document) -> Document:
    """Finds the OME attributes, which 0.5 keeps under "ome" and 0.4 at the top."""
    return part if isinstance(part := attributes.get("ome"), dict) else attributes


def read_image(name: str, group: Node) -> Image | None:
    """Returns None unless the group is OME-Zarr. Other conventions use `multiscales` too."""
    part = _ome_part(group.attributes)
    if "multiscales" not in part:
        return None
    first = listed[0] if isinstance(listed := part["multiscales"], list) and listed else None
    fields = first if isinstance(first, dict) else {}
    version = fields.get("version") if part is group.attributes else part.get("version")
    if version not in VERSIONS.values() and (version is not None or "axes" not in fields):
        return None
    try:
        return Image(name, _levels(fields))
    except (ValueError, KeyError) as error:
        raise _invalid(name, f"{'no ' if isinstance(error, KeyError) else ''}{error}") from None
    except (TypeError, AttributeError, OverflowError):
        raise _invalid(name, "a field of the wrong type") from None


def beside_levels(nodes: dict[str, Node]) -> str | None:
    """Finds an array that is not a level of the image at the root, such as a label image."""
    try:
        image = read_image("", nodes[""])
    except BadInputError:
        image = None
    levels = image.levels if image else {}
    return next((key for key, node in nodes.items() if key and node.is_array and key not in levels), None)


def _attributes(zarr_format: int, part: Document) -> Document:
    return part if zarr_format == 2 else {"ome": {"version": VERSIONS[3]} | part}


def image_group(name: str, level: Level, zarr_format: int, is_label: bool) -> Node:
    """The group of an image whose only level is at ONLY_LEVEL."""
    version = {"version": VERSIONS[zarr_format]}
    multiscale: Document = (version if zarr_format == 2 else {}) | {
        "name": name,
        "axes": level.axes,
        "datasets": [{"path": ONLY_LEVEL, "coordinateTransformations": level.own}],
        **({"coordinateTransformations": level.shared} if level.shared else {}),
    }
    part: Document = {"multiscales": [multiscale], **({"image-label": version} if is_label else {})}
    return new_group(zarr_format, _attributes(zarr_format, part))


def listing_label(group: Node, label: str, present: bool) -> Node:
    """Returns a `labels` group with that label image added to its list, or removed from it."""
    part = _ome_part(group.attributes) if group.format == 2 or "ome" in group.attributes else {}
    names = listed if isinstance(listed := part.get("labels"), list) else []
    if (label in names) != present:
        names = [*names, label] if present else [name for name in names if name != label]
    attributes = group.attributes | _attributes(group.format, part | {"labels": names})
    return Node(group.document | ({"attributes": attributes} if group.format == 3 else {}), attributes)
