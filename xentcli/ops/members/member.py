"""One tensor of the output, and the tensors of the inputs that make it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from xentcli.stores.protocol import Sink, Source


class Input(NamedTuple):
    """A checkpoint's members, under the names that they have in PARAMS."""

    members: Mapping[str, Source]
    # Its own names for them, where those differ.
    own_names: Mapping[str, str]

    def source(self, key: str) -> Source:
        return self.members[self.own_names.get(key, key)]

    def sources_but(self, keys: Iterable[str]) -> Iterator[Source]:
        left_out = {self.own_names.get(key, key) for key in keys}
        return (self.members[name] for name in self.members if name not in left_out)


class Member(NamedTuple):
    """Its sources are looked up as needed, since one for every member of every input would fill memory."""

    inputs: Sequence[Input]
    key: str
    sink: Sink
    # Where the sources' axis 0 has the sink's first entry.
    start: int = 0
    # It is copied from PARAMS, which is then its only input.
    is_kept: bool = False

    @classmethod
    def of_sources(cls, sources: Sequence[Source], sink: Sink, start: int = 0) -> "Member":
        return cls([Input({"": source}, {}) for source in sources], "", sink, start)

    def source(self, position: int) -> Source:
        return self.inputs[position].source(self.key)

    def sources(self) -> Iterator[Source]:
        return (each.source(self.key) for each in self.inputs)
