"""Where an output is written until it is whole, and how it then takes its place."""

from abc import ABC, abstractmethod

from xentcli.errors import XentError
from xentcli.stores.protocol import Output


class Staging(ABC):
    """An attempt is named `<job>-<suffix>`; each `--resume` of a job is another attempt."""

    def __init__(self, path: str, output: Output, in_place: bool = False) -> None:
        self.path, self.output, self.in_place = path, output, in_place

    def check(self, overwrite: bool) -> None:
        """Refuse to replace what may not be replaced."""
        if self.in_place or not self._occupied():
            return
        if reason := self._obstacle():
            raise XentError(
                f"{self.output.name} exists and is never overwritten: {reason}; choose another path"
            )
        if not overwrite and self._holds_tensor():
            raise XentError(f"{self.output.name} exists; add --overwrite to replace it")

    @abstractmethod
    def _occupied(self) -> bool: ...

    def _obstacle(self) -> str | None:
        return self.output.obstacle(self.path)

    def _holds_tensor(self) -> bool:
        return True

    def lock(self) -> None:  # noqa: B027
        pass

    def unlock(self) -> None:  # noqa: B027
        pass

    def remove_empty_parents(self) -> None:  # noqa: B027
        """Those that `lock` made."""

    def sync_all(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def begin(self, attempt: str) -> None:
        """Discard any leftovers and create the output anew."""

    @abstractmethod
    def adopt(self, job: str, attempt: str, mark: str | None = None) -> bool:
        """Take over what an earlier attempt at the job has written, or sealed, if it is still there."""

    @abstractmethod
    def seal(self) -> str:
        """Complete the staged output, durably. Returns the mark by which `is_published` knows it."""

    @abstractmethod
    def is_published(self, mark: str) -> bool: ...

    @abstractmethod
    def publish(self) -> None: ...

    def settle(self) -> None:
        """What follows `publish`, which an attempt that was killed just then may not have done."""
        self.output.update_parents()

    @abstractmethod
    def discard(self, published: bool) -> None: ...
