"""The documents that make a folder an array or a group, in both versions of the format."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from xentcli.errors import BadInputError
from xentcli.stores.io.folders import Folder, Request

Document: TypeAlias = dict[str, Any]
METADATA_KEYS = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
MAX_METADATA_BYTES = 32 << 20
# Under any of the encodings.
CHUNK_KEY = re.compile(r"c([./][0-9]+)*|[0-9]+([./][0-9]+)*")
GROUP_FIELDS = ("zarr_format", "node_type", "attributes", "consolidated_metadata")
ARRAY_FIELDS = (
    "zarr_format", "node_type", "attributes", "shape", "data_type", "chunk_grid", "chunk_key_encoding",
    "fill_value", "codecs", "storage_transformers", "dimension_names",
)  # fmt: skip


def encode_json(document: Any) -> bytes:
    return json.dumps(document, indent=2).encode()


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
        """By file name, with the one that makes the node exist last."""
        if self.format == 3:
            return {"zarr.json": self.document}
        return ({".zattrs": self.attributes} if self.attributes else {}) | {self.marker: self.document}

    @property
    def marker(self) -> str:
        return "zarr.json" if self.format == 3 else ".zarray" if self.is_array else ".zgroup"

    def require_understood(self, name: str) -> None:
        """An unknown field of v3 may change what the data means, unless it says that it does not."""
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
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"{'no ' if isinstance(error, KeyError) else ''}{error}".partition("\n")[0]
        raise BadInputError(f"{file} is not valid Zarr metadata ({cause:.200}); save it again") from None


def read_node(name: str, folder: Folder) -> Node | None:
    """The array or group at the folder's root, from its own files: consolidated copies go stale."""
    replies = folder.fetch([Request(key, most=MAX_METADATA_BYTES) for key in METADATA_KEYS])
    texts = {key: text for key, text in zip(METADATA_KEYS, replies, strict=True) if text is not None}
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
