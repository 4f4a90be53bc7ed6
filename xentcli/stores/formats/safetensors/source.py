"""The tensors of safetensors files as sources, each made only when it is asked for."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from xentcli.dtypes import BYTE
from xentcli.stores.formats.flat import FlatSource
from xentcli.stores.formats.safetensors.header import DTYPES, Kind, Table, read_header
from xentcli.stores.io.headers import note_file
from xentcli.stores.protocol import Container, Source


class OpaqueMember(FlatSource):
    """float8 and its like, as bytes that can only be copied."""

    def __init__(self, name: str, path: str, offset: int, kind: Kind) -> None:
        shape = kind.shape if prod(kind.shape) == kind.nbytes else (kind.nbytes,)
        super().__init__(name, path, offset, shape, BYTE)
        self.opaque, self.declared_shape = kind.code, kind.shape


# Planning asks for each member several times.
@lru_cache(maxsize=4096)
def _source(name: str, path: str, offset: int, kind: Kind) -> Source:
    if kind.code not in DTYPES:
        return OpaqueMember(name, path, offset, kind)
    return FlatSource(name, path, offset, kind.shape, DTYPES[kind.code])


class Shard(NamedTuple):
    """One file's tensors."""

    name: str
    path: str
    data_start: int
    table: Table
    # Comes before their names, in a container of several files.
    prefix: str = ""

    def find(self, member: str) -> Source | None:
        key = member.removeprefix(self.prefix)
        if not member.startswith(self.prefix) or (row := self.table.rows.get(key)) is None:
            return None
        offset = self.data_start + self.table.starts[row]
        return _source(f"{self.name}/{key}", self.path, offset, self.table.kinds[row])


class ShardMembers(Mapping[str, Source]):
    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        # Members are mostly asked for in order, so a search starts where the last one ended.
        self._recent = 0

    def __getitem__(self, member: str) -> Source:
        for number in range((recent := self._recent) - len(self.shards), recent):
            if (source := self.shards[number].find(member)) is not None:
                self._recent = number % len(self.shards)
                return source
        raise KeyError(member)

    def __iter__(self) -> Iterator[str]:
        return (shard.prefix + key for shard in self.shards for key in shard.table.rows)

    def __len__(self) -> int:
        return sum(len(shard.table.rows) for shard in self.shards)


class SafetensorsFile(Container):
    def __init__(self, name: str, path: str, prefix: str = "") -> None:
        note_file(path)
        header = read_header(name, path)
        self.shard, self.metadata = (
            Shard(name, path, header.data_start, header.table, prefix),
            header.metadata,
        )
        super().__init__(name, ShardMembers([self.shard]), path)
