"""What makes a job the same job, so that `--resume` may continue it."""

from typing import Any

from xentcli.engine.journal import Record, as_stored
from xentcli.options.common import Options
from xentcli.options.option import Option
from xentcli.options.values import Tensors, shown
from xentcli.printable import redacted
from xentcli.stores.paths import absolute

# A format 1 journal lists these options even at their defaults. For a job with no output, its file
# is named after a hash of that list, so finding it takes the same list.
_SHARED = "--dtype --backend --chunks --compression --zarr-format"
_ROWS = f"--output --axis --temperature --softcap --from-probs {_SHARED}"
_SCORES = f"--ignore-index --mask --shift --worst --plot {_ROWS}"
FORMAT_1_OPTIONS = {
    "loss": "LOGITS LABELS --backprop --reduction --class-weights --sample-weights --label-smoothing "
    f"--z-loss {_SCORES}",
    "compare": f"REFERENCE CANDIDATE --labels --classes {_SCORES}",
}


def _stored(option: Option[Any], value: Any) -> Any:
    if value is None or option.kind in ("flag", "value", "many"):
        return as_stored(value)
    if option.kind == "outputs":
        return {name: absolute(path) for name, path in value.items()}
    if isinstance(value, Tensors):
        return [redacted(absolute(str(path))) for path in value]
    return redacted(absolute(value))


def identity(options: Options) -> Record:
    """The command, and the options that affect its result. Every tensor must be a path.

    Options at their defaults are left out, so that a new option changes no existing job's identity.
    """
    return {"command": options.command} | {
        option.spelling: _stored(option, value)
        for name, option in options.declared().items()
        if option.shapes_result and (value := getattr(options, name)) != option.default
    }


def format_1_identity(options: Options) -> Record:
    """The job's identity as a format 1 journal has it."""
    listed = FORMAT_1_OPTIONS.get(options.command, "").split()
    defaults = {o.spelling: o.default for o in options.declared().values() if o.spelling in listed}
    # There, the default of --worst is null and not 0.
    return defaults | {"--worst": None} | identity(options)


def changed_option(earlier: Record, options: Options) -> tuple[str, str] | None:
    """The first option in which an earlier identity differs, and in words what it was then."""
    if earlier.get("command") != options.command:
        return "the command", str(earlier.get("command"))
    now = identity(options)
    defaults = {option.spelling: as_stored(option.default) for option in options.declared().values()}
    for spelling in {**now, **earlier}:
        default = defaults.get(spelling)
        was = default if earlier.get(spelling) is None else earlier[spelling]
        if was != now.get(spelling, default):
            return spelling, "not given" if was == default else "given" if was is True else shown(was)
    return None
