"""NumPy's BLAS, held to one thread for each of xent's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _SharedLimit:
    """Keeps a BLAS whose limit is the whole process's at one thread for as long as anyone multiplies.

    threadpoolctl lets only the thread that set such a limit lift it, and the first to start
    multiplying is seldom the last to stop. So a thread of its own does both.
    """

    def __init__(self) -> None:
        self._changing = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._changing:
            if not self._users:
                limited, self._unused = threading.Event(), threading.Event()
                self._keeper = threading.Thread(target=self._keep, args=(_libraries(), limited), daemon=True)
                self._keeper.start()
                limited.wait()
            self._users += 1

    def __exit__(self, *failure: object) -> None:
        with self._changing:
            self._users -= 1
            if not self._users:
                self._unused.set()
                self._keeper.join()

    def _keep(self, libraries: ThreadpoolController, limited: threading.Event) -> None:
        try:
            with libraries.limit(limits=1):
                limited.set()
                self._unused.wait()
        finally:
            limited.set()


_shared_limit = _SharedLimit()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """More would fight xent's threads for the cores, and cut up a product in a way that changes its bits."""
    # The second is for a BLAS with a limit for each thread, such as MKL.
    with _shared_limit, _libraries().limit(limits=1):
        yield
