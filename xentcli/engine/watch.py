"""Making sure that all of a job's blocks, in all its attempts, saw the same inputs."""

from collections.abc import Iterator
from contextlib import contextmanager

from xentcli.engine.journal import JobRecord
from xentcli.errors import BadInputError, XentError
from xentcli.printable import redacted
from xentcli.stores.io.headers import Headers
from xentcli.stores.io.stamps import UNLISTED, Survey, sample, survey
from xentcli.stores.paths import ancestors, is_url

# On file systems with reliable times, only this many inputs are sampled, evenly spread.
MOST_SAMPLED = 256


class InputChangedError(BadInputError):
    def __init__(self, path: str) -> None:
        super().__init__(f"{path} changed while it was being read; run again when it is complete")


class InputWatch:
    """Remembers the inputs as they were when the attempt began."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths
        self._surveys: dict[str, Survey] = {}
        self.samples: dict[str, str] = {}
        self._sampled: list[str] = []
        # Inputs without reliable inodes and times. Their samples are also compared within an attempt.
        self._undependable: list[str] = []

    def begin(self, headers: Headers) -> None:
        self._surveys = {path: survey(path) for path in self.paths}
        if path := headers.first_changed(self.paths):
            raise InputChangedError(path)
        folders = {path for path, found in self._surveys.items() if not found.of_file}
        for path, found in self._surveys.items():
            # A folder's sample covers its files. A URL that cannot be listed has too weak a stamp alone.
            is_local = not is_url(path) and (not folders or folders.isdisjoint(ancestors(path)))
            if is_local or found.stamp.startswith(UNLISTED):
                (self._sampled if found.is_dependable else self._undependable).append(path)
        self._sampled = self._sampled[:: len(self._sampled) // MOST_SAMPLED + 1]
        self.samples = {path: sample(path) for path in self._undependable}

    @property
    def stamps(self) -> dict[str, str]:
        return {redacted(path): found.stamp for path, found in self._surveys.items()}

    def take_samples(self) -> None:
        """Samples the inputs for the journal, since a later attempt cannot trust inodes."""
        self.samples |= {path: sample(path) for path in self._sampled if path not in self.samples}

    def check(self, quickly: bool = False) -> None:
        """Raises if any input has changed. A quick check, as at a checkpoint, lists no folder."""
        for path, before in self._surveys.items():
            if (before.of_file or not quickly) and survey(path).differs_from(before):
                raise InputChangedError(path)
        for path in () if quickly else self._undependable:
            if sample(path) != self.samples[path]:
                raise InputChangedError(path)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Checks the inputs on exit, even after an error, since a changing input can cause any error."""
        try:
            yield
        except Exception:
            try:
                self.check()
            except (OSError, XentError) as error:
                if isinstance(error, InputChangedError):
                    raise
            raise
        self.check()

    def changed_since(self, earlier: JobRecord) -> list[str]:
        """Lists the inputs that were changed, added or removed since an earlier attempt's journal."""
        before, now, samples = earlier["inputs"], self.stamps, earlier.get("samples", {})
        paths = {redacted(path): path for path in self.paths}
        return [
            path
            for path in now | before
            if before.get(path) != now.get(path) or (path in samples and sample(paths[path]) != samples[path])
        ]
