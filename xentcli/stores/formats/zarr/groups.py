"""Hierarchies: walking them, and keeping consolidated metadata true."""

import json
from collections.abc import Iterator

from xentcli.stores.formats.zarr.nodes import Node, encode_json, read_node
from xentcli.stores.io.folders import Folder
from xentcli.stores.patterns import natural_order


def below(parent: str, key: str) -> str:
    return f"{parent}/{key}" if parent and key else parent or key


def walk(name: str, folder: Folder, node: Node, key: str = "") -> Iterator[tuple[str, Node]]:
    """The node and all below it, parents first."""
    yield key, node
    if not node.is_array:
        for child in sorted(folder.subfolders(), key=natural_order):
            inner = folder.below(child)
            if (found := read_node(f"{name}/{child}", inner)) is not None:
                yield from walk(f"{name}/{child}", inner, found, below(key, child))


def is_consolidated(folder: Folder, group: Node) -> bool:
    if group.format == 2:
        return folder.get(".zmetadata") is not None
    return group.document.get("consolidated_metadata") is not None


def consolidated_paths(folder: Folder, group: Node) -> list[str]:
    """The nodes below a group, as its consolidated metadata has them."""
    try:
        if group.format == 3:
            return list(map(str, group.document["consolidated_metadata"]["metadata"]))
        return [file.rpartition("/")[0] for file in json.loads(folder.get(".zmetadata") or "")["metadata"]]
    except (ValueError, TypeError, LookupError, AttributeError):
        return []


def _inline(documents: dict[str, object]) -> dict[str, object]:
    return {"consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": documents}}


def consolidated(group: Node, nodes: dict[str, Node]) -> tuple[str, bytes]:
    """The file that lists a group's nodes, the group itself being the one with the empty key."""
    nodes = {key: node for key, node in nodes.items() if node.format == group.format}
    if group.format == 2:
        listed = {below(key, file): d for key, node in nodes.items() for file, d in node.documents().items()}
        return ".zmetadata", json.dumps({"metadata": listed, "zarr_consolidated_format": 1}).encode()
    members: dict[str, object] = {
        key: node.document if node.is_array else node.document | _inline({})
        for key, node in nodes.items()
        if key
    }
    return "zarr.json", encode_json(group.document | _inline(members))
