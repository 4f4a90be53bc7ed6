"""The documents that make a folder an array or a group, in both versions, and their consolidated copies."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from xentcli.errors import JSON_ERRORS, BadInputError
from xentcli.stores.io.folders import Folder, Request
from xentcli.stores.paths import ZARR_MARKERS, natural_order

Document: TypeAlias = dict[str, Any]
NODE_FILES = (*ZARR_MARKERS, ".zattrs")
MAX_METADATA_BYTES = 32 << 20
# Matches a chunk's key under any of Zarr's key encodings.
CHUNK_KEY = re.compile(r"c([./][0-9]+)*|[0-9]+([./][0-9]+)*")
GROUP_FIELDS = ("zarr_format", "node_type", "attributes", "consolidated_metadata")
ARRAY_FIELDS = (
    "zarr_format", "node_type", "attributes", "shape", "data_type", "chunk_grid", "chunk_key_encoding",
    "fill_value", "codecs", "storage_transformers", "dimension_names",
)  # fmt: skip


class Node:
    """An array's or a group's document, and its attributes, which v2 keeps apart."""

    def __init__(self, document: Document, attributes: Document | None = None) -> None:
        self.document = document
        self.format: int = document["zarr_format"]
        if self.format not in (2, 3):
            raise ValueError(f"zarr_format {self.format}")
        self.attributes = dict((document.get("attributes") if self.format == 3 else attributes) or {})
        self.is_array = "shape" in document if self.format == 2 else document["node_type"] != "group"

    def documents(self) -> dict[str, Document]:
        """Maps file names to documents. The one that makes the node exist comes last."""
        if self.format == 3:
            return {"zarr.json": self.document}
        return ({".zattrs": self.attributes} if self.attributes else {}) | {self.marker: self.document}

    def files(self) -> dict[str, bytes]:
        return {file: json.dumps(document, indent=2).encode() for file, document in self.documents().items()}

    @property
    def marker(self) -> str:
        return "zarr.json" if self.format == 3 else ".zarray" if self.is_array else ".zgroup"

    def require_understood(self, name: str) -> None:
        """Refuses an unknown v3 field, which may change what the data means, unless marked optional."""
        for field, value in self.document.items() if self.format == 3 else ():
            optional = isinstance(value, dict) and value.get("must_understand") is False
            if field not in (ARRAY_FIELDS if self.is_array else GROUP_FIELDS) and not optional:
                raise BadInputError(
                    f"{name}/zarr.json has the field {field!a:.100}, which xent does not know and may "
                    "not ignore; save it without that extension"
                )


def new_group(zarr_format: int, attributes: Document) -> Node:
    if zarr_format == 2:
        return Node({"zarr_format": 2}, attributes)
    return Node({"zarr_format": 3, "node_type": "group", "attributes": attributes})


@contextmanager
def parsing(file: str) -> Iterator[None]:
    try:
        yield
    except JSON_ERRORS as error:
        cause = f"{'no ' if isinstance(error, KeyError) else ''}{error}".partition("\n")[0]
        raise BadInputError(f"{file} is not valid Zarr metadata ({cause:.200}); save it again") from None


def read_node(name: str, folder: Folder) -> Node | None:
    """Reads the array or group in a folder from its own files, since consolidated copies go stale."""
    replies = folder.fetch([Request(key, most=MAX_METADATA_BYTES) for key in NODE_FILES])
    texts = {key: text for key, text in zip(NODE_FILES, replies, strict=True) if text is not None}
    marker = next((key for key in texts if key != ".zattrs"), None)
    if marker is None:
        return None
    if max(map(len, texts.values())) > MAX_METADATA_BYTES:
        raise BadInputError(f"{name} has metadata past the limit of 32 MiB; store less in its attributes")
    with parsing(f"{name}/.zattrs"):
        attributes = None if marker == "zarr.json" else dict(json.loads(bytes(texts.get(".zattrs", b"{}"))))
    with parsing(f"{name}/{marker}"):
        node = Node(json.loads(bytes(texts[marker])), attributes)
        if node.marker != marker:
            raise ValueError("its format or shape")
    return node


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
    except JSON_ERRORS:
        return []


def _inline(documents: dict[str, object]) -> dict[str, object]:
    return {"consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": documents}}


def consolidated(group: Node, nodes: dict[str, Node]) -> tuple[str, bytes]:
    """Builds the name and text of a group's consolidated metadata. In `nodes` the group's key is ""."""
    nodes = {key: node for key, node in nodes.items() if node.format == group.format}
    if group.format == 2:
        listed = {below(key, file): d for key, node in nodes.items() for file, d in node.documents().items()}
        return ".zmetadata", json.dumps({"metadata": listed, "zarr_consolidated_format": 1}).encode()
    members: dict[str, object] = {
        key: node.document if node.is_array else node.document | _inline({})
        for key, node in nodes.items()
        if key
    }
    return "zarr.json", json.dumps(group.document | _inline(members), indent=2).encode()
