"""Everything about older journals. `upgrade` converts formats 1 and 2 to the current one."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from xentcli.backends.protocol import Totals
from xentcli.backends.terms import UpdateCounts
from xentcli.engine.job import Job
from xentcli.engine.journal import FORMAT, Journal, Record, digest
from xentcli.engine.results import to_journal
from xentcli.ops.members.work import MembersPass, MemberTally
from xentcli.ops.passes.rows import RowPass
from xentcli.ops.statistics.divergence import DivergenceErrors
from xentcli.ops.statistics.errors import Scatter, Scatters
from xentcli.ops.statistics.keyed_sums import KeyedSums
from xentcli.ops.statistics.spread import Spread
from xentcli.options.common import Options
from xentcli.stores.formats.attributes import Unpacked
from xentcli.stores.io.stamps import stamp
from xentcli.stores.patterns import Joined
from xentcli.stores.protocol import Source
from xentcli.stores.publish.local import LocalStaging

# Format 1 lists options even at their defaults. These are the defaults that are not null, false or empty.
DEFAULTS = {
    "--axis": -1, "--temperature": 1.0, "--ignore-index": -100, "--reduction": "sum", "--backend": "cpu",
}  # fmt: skip
# A format 1 journal without an output is named after a checksum of all the options, which were these.
_FLAGS = {"--from-probs": False, "--shift": False, "--axis": -1, "--temperature": 1.0, "--backend": "cpu"}
_SCORES = _FLAGS | {"--ignore-index": -100}
_SCORES |= dict.fromkeys(("--output", "--softcap", "--mask", "--worst", "--plot", "--dtype", "--chunks"))
_SCORES |= dict.fromkeys(("--compression", "--zarr-format"))
FORMAT_1_OPTIONS: dict[str, Record] = {
    "compare": _SCORES | dict.fromkeys(("--labels", "--classes")),
    "loss": _SCORES
    | dict.fromkeys(("--backprop", "--class-weights", "--sample-weights"))
    | {"--reduction": "sum", "--label-smoothing": 0.0, "--z-loss": 0.0},
}
# With these options a finished block may hold another answer than today's, or lack a check.
REINTERPRETED = ("--head", "--reference-head", "--candidate-head", "--reference-indices", "--missing")
# These counts were warnings and are now refusals, so blocks with any are done again.
DOUBTFUL = ("unnormalised", "improper", "reference_improper")


def upgrade(record: Record, job: Job) -> Record:
    """Converts a job's journal. `job` must have been planned for the record's budget."""
    new: Record = record | {"format": FORMAT, "options": _options(record["options"], job.identity or {})}
    new["samples"], new["layouts"] = record.get("samples", {}), job.layouts_checksum
    # Older versions did not watch a model's config, so its being an input now is no change.
    settings = (path for path in job.input_paths if path.endswith(".json") and path not in record["inputs"])
    new["inputs"] = record["inputs"] | {path: stamp(path) for path in settings}
    is_outdated = _means_something_else(new["options"], job)
    if "--axis" in (job.identity or {}) and "--axis" not in new["options"]:
        # The last axis was the default, even where the file names another.
        new["options"]["--axis"], is_outdated = (job.identity or {})["--axis"], True
    if "marks" in record:
        # An update in place may have been applied, so its record always stays.
        if not is_outdated or any(staging.in_place for staging in job.stagings):
            return new | {"marks": {path: _mark(mark, path, job) for path, mark in record["marks"].items()}}
        return new | {"marks": {}, "outdated": True}
    if not record["done"]:
        return new
    result = None if is_outdated or record["plan"] != _plan_checksum(job) else _result(record, job)
    if result is None:
        return new | {"outdated": True}
    entry = {"block_shapes": job.main.block_shapes, "done": record["done"], "counts": record["counts"]}
    return new | {"passes": {job.main.name: entry | to_journal(result)}}


def upgrade_run(record: Record, steps: Sequence[tuple[Record, Options]]) -> Record:
    """Converts a run's journal. `steps` has each step's current identity and options."""
    for entry, (now, options) in zip(record["steps"], steps, strict=False):
        entry["options"] = _options(entry["options"], now)
        entry.setdefault("condition_held", bool(options.held_conditions(entry["summary"])))
    return record | {"steps": [{"condition_held": False, "matches": {}} | entry for entry in record["steps"]]}


def _options(options: Record, now: Record) -> Record:
    """An older job's identity as it would be written today. `now` is that of the job that resumes it."""
    given = {
        key: value for key, value in options.items() if value not in (None, [], DEFAULTS.get(key, False))
    }
    # 0 equals False, but for these it is no default.
    given |= {key: 0 for key in ("--axis", "--ignore-index", "--scale") if options.get(key) == 0}
    # `--missing fill` was the default, and so was left out.
    return {"--missing": "fill"} | given if now.get("--missing") == "fill" else given


def rename_older_journal(job: Job) -> Record | None:
    """Finds a journal that is named after an older listing of the job's options, and renames it."""
    now = job.identity or {}
    older = {key: value for key, value in now.items() if (key, value) != ("--missing", "fill")}
    for options in (older, FORMAT_1_OPTIONS.get(now["command"], {}) | older):
        journal = Journal.of_user(options)
        if (record := journal.read(strictly=False)) and record["format"] < FORMAT:
            os.replace(journal.path, job.journal.path)
            return record
    return None


def _sources(job: Job) -> list[Source]:
    main = job.main
    if isinstance(main, MembersPass):
        return [source for member in main.members for source in member.sources()]
    assert isinstance(main, RowPass)
    return [source for piece in main.pieces for source in piece.pairing.sources.values()]


def _means_something_else(options: Record, job: Job) -> bool:
    """Whether an older version gave such a job another answer than today's, or did not check it."""
    main, sources = job.main, _sources(job)
    parts = (part for each in sources for part in (each.parts if isinstance(each, Joined) else [each]))
    if options.keys() & REINTERPRETED or any(isinstance(part, Unpacked) for part in parts):
        return True
    if isinstance(main, MembersPass):
        return any(member.sink.dtype.kind in "iu" and not member.is_kept for member in main.members)
    assert isinstance(main, RowPass)
    piece = main.pieces[0]
    ignores_a_class = (
        options.get("--per-class") and 0 <= options.get("--ignore-index", -1) < main.math.classes
    )
    has_masks = options.keys() & {"--mask", "--label-mask"}
    uses_documents = piece.labelling.document_starts is not None and (
        piece.labelling.shift or any(name.startswith("sequence_") for name in options.get("--write", ()))
    )
    return bool(ignores_a_class or has_masks or uses_documents)


def _plan_checksum(job: Job) -> str:
    """Older formats store this checksum instead of the block shapes."""
    main = job.main
    shapes = (
        [p.shape for p in main.pieces] if isinstance(main, RowPass) else [g.shape for g in main.grids.grids]
    )
    return digest([list(zip(shapes, main.block_shapes, strict=True)), job.layouts])


def _result(record: Record, job: Job) -> Any:
    """The merged result of the finished blocks; None if it lacks something."""
    partial, totals, main = record["partial"], dict(record["partial"]["totals"]), job.main
    if isinstance(main, MembersPass):
        counts = {name: int(totals.get(name, 0)) for name in UpdateCounts._fields}
        # Format 1 did not look for NaNs, and format 2 not for whether they were new.
        return None if counts["nans"] else MemberTally(UpdateCounts(**counts))
    assert isinstance(main, RowPass)
    absent = any(record["counts"].get(f"missing {role}") for role in ("logits", "reference", "candidate"))
    if absent or any(map(totals.get, DOUBTFUL)) or partial.get("like_probabilities"):
        return None
    # In format 1, compare's `nll_sum` is the reference's and the other the candidate's.
    if (other := totals.pop("other_nll_sum", None)) is not None and main.math.target == "reference":
        totals |= {"nll_sum": other, "reference_nll_sum": totals["nll_sum"]}
    result: Record = {"totals": Totals(**totals)}
    for statistic in main.statistics.named:
        if statistic.name not in partial and statistic.columns:
            return None
        if (value := partial.get(statistic.name)) is not None:
            result[statistic.name] = _value(statistic.name, value)
        # A loss had no standard error, and goes on without one. A comparison had those over rows alone.
        if isinstance(statistic, DivergenceErrors):
            if statistic.has_sequences or not partial.get("spread"):
                return None
            result[statistic.name] = _errors_over_rows(statistic.keys, partial, result)
    return result


def _errors_over_rows(keys: Sequence[str], partial: Record, result: Record) -> Scatters:
    rows, mean, squares = partial["spread"][:3]
    matches = result["totals"].matches
    terms = [(rows * mean, squares), (matches, matches * (rows - matches) / rows)]
    if drift := result.get("label_drift"):
        gaps, squared_gaps = drift["gap"].total(), drift.pop("gap^2").total()
        terms.append((gaps, squared_gaps - gaps * gaps / rows))
    of_rows = {key: Scatter.of_single_rows(rows, *term) for key, term in zip(keys, terms, strict=True)}
    return Scatters(of_rows, {}, {}, {})


def _value(name: str, stored: Any) -> Any:
    if name == "worst":
        return np.array(stored[1])
    if name == "positions":
        return np.array(stored)
    if name == "spread":
        return Spread(stored[0], stored[3], np.array(stored[4]))
    if not isinstance(stored, dict):
        return stored
    if "table" not in stored:
        return {key: _value(key, each) for key, each in stored.items()}
    # The next block's sums bring the true size.
    table = np.array(stored["table"], np.int64).reshape(-1, stored["width"])
    return KeyedSums(0, np.array(stored["keys"], np.int64), table)


def _mark(mark: str, path: str, job: Job) -> str:
    """Converts a format 1 mark: `inode N`, followed by today's mark if the update is in place."""
    inode, _, rest = mark.partition(", ")
    staging = next((each for each in job.stagings if each.path == path), None)
    if not mark.startswith("inode ") or not isinstance(staging, LocalStaging):
        return mark
    staged = [entry.path for entry in os.scandir(staging.scratch)] if os.path.isdir(staging.scratch) else []
    holders = [p for p in (path, *staged) if os.path.lexists(p) and inode == f"inode {os.lstat(p).st_ino}"]
    return rest or (staging.stamp(holders[0]) if holders else mark)
