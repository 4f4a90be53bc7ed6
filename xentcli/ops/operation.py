"""What an operation is: a function from its options to the procedure that carries them out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Protocol

from xentcli.backends import open_backend
from xentcli.backends.protocol import Backend
from xentcli.engine.job import Summary
from xentcli.engine.work import Ledger, Outcome, Work, Workspace
from xentcli.ops.context import Context


class BackendWork(Work):
    """Work that computes on the job's backend."""

    def __init__(self, context: Context) -> None:
        # By name, because each process of a cluster opens its own.
        self.backend_name, self.device = context.backend_name, context.options.device
        self.inline = context.has_device_arrays

    @property
    def backend(self) -> Backend:
        return open_backend(self.backend_name, self.device)

    def run(self, number: int, space: Workspace) -> Outcome:
        memory = self.backend.memory if self.inline else None
        with memory.queued() if memory else nullcontext():
            return super().run(number, space)


class Procedure(ABC):
    """A job that is planned, with its inputs open and checked, and nothing written yet."""

    work: Work

    def prepare(self, run: Callable[[Work], Any], ledger: Ledger) -> None:  # noqa: B027
        """Any passes that must come before the blocks that `ledger` lacks.

        `run` does all blocks of another work, and returns their merged partial.
        """

    @abstractmethod
    def report(self, ledger: Ledger) -> Summary:
        """The command's own keys of the summary, once every block is done. It may still warn or fail."""


class Operation(Protocol):
    """The module of one command, such as `loss.py`."""

    # The numbers in its summary, each with the option without which it is not reported, or None.
    NUMBERS: Mapping[str, str | None]

    def plan(self, options: Any, context: Context) -> Procedure:
        """`options` is of the command's own class."""
