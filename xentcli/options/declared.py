"""Every argument and option, declared once for the command line, config files and Python."""

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from xentcli.backends import MODULES
from xentcli.errors import UsageError
from xentcli.options import values

MAX_CLASSES = 2**31 - 1
MAX_WORST = 100_000
Options = SimpleNamespace

JOBS = ("softmax", "loss", "update", "compare")
ROW_JOBS = ("softmax", "loss", "compare")
SCORES = ("loss", "compare")


class Option(NamedTuple):
    name: str
    commands: tuple[str, ...]
    kind: Literal["argument", "input", "output", "flag", "value", "many"]
    parse: values.Parser
    metavar: str = ""
    help: str = ""
    default: Any = None
    # False if a job may be resumed with another value.
    shapes_result: bool = True

    @property
    def spelling(self) -> str:
        return self.name.upper() if self.kind == "argument" else "--" + self.name.replace("_", "-")


def _argument(name: str, *commands: str) -> Option:
    return Option(name, commands, "argument", values.tensor)


def _input(name: str, commands: tuple[str, ...], text: str) -> Option:
    return Option(name, commands, "input", values.tensor, "T", text)


def _output(name: str, command: str, text: str) -> Option:
    return Option(name, (command,), "output", values.destination, "OUT", text)


def _flag(name: str, commands: tuple[str, ...], text: str, shapes_result: bool = True) -> Option:
    return Option(name, commands, "flag", values.flag, "", text, False, shapes_result)


def _value(
    name: str, commands: tuple[str, ...], parse: values.Parser, metavar: str, text: str, default: Any = None
) -> Option:
    return Option(name, commands, "value", parse, metavar, text, default)


def _choice(
    name: str, commands: tuple[str, ...], choices: Iterable[Any], text: str, default: Any = None
) -> Option:
    choices = tuple(choices)
    return _value(name, commands, values.choice(*choices), "|".join(map(str, choices)), text, default)


def _many(name: str, commands: tuple[str, ...], parse: values.Parser, metavar: str, text: str) -> Option:
    return Option(name, commands, "many", values.many(parse), metavar, f"{text} Repeatable.", ())


def _free(option: Option) -> Option:
    return option._replace(shapes_result=False)


_POSITIVE = values.number(1e-30, 1e30)
_COUNT = values.integer(1, MAX_CLASSES)

# fmt: off
OPTIONS = (
    _argument("logits", "softmax", "loss"),
    _argument("labels", "loss"),
    _argument("params", "update"),
    _argument("update", "update"),
    _argument("reference", "compare"),
    _argument("candidate", "compare"),

    _output("output", "softmax", "Write the probabilities."),
    _flag("log", ("softmax",), "Write their logarithms."),
    _value("top_k", ("softmax",), _COUNT, "K", "Keep the K largest of each row, largest first."),
    _output("indices", "softmax", "Write the classes of the top K, or without --top-k the argmax."),

    _output("output", "loss", "Write each row's loss."),
    _output("backprop", "loss", "Write the gradient with respect to the logits."),
    _choice("reduction", ("loss",), ("sum", "mean"), "The total that --backprop differentiates.", "sum"),
    _input("class_weights", ("loss",), "One weight for each class."),
    _input("sample_weights", ("loss",), "One weight for each row; 0 ignores it."),
    _value("label_smoothing", ("loss",), values.number(0, 1), "E", "Share spread over all classes.", 0.0),
    _value("z_loss", ("loss",), values.number(0, 1e30), "L", "Add L * logsumexp^2 to each row.", 0.0),

    _choice("op", ("update",), ("assign", "add", "sub", "lerp"), "What to do with UPDATE. Required."),
    _output("output", "update", "Write the new params."),
    _flag("in_place", ("update",), "Replace PARAMS, in one step."),
    _value("scale", ("update",), values.number(), "S", "Multiply the step by S. Required for lerp."),
    _many("exclude", ("update",), values.text, "GLOB", "Keep these members unchanged."),
    _many("strip_prefix", ("update",), values.text, "P", "Match member names without this prefix."),

    _output("output", "compare", "Write each row's KL divergence."),
    _input("labels", ("compare",), "Also report both perplexities on these labels."),
    _value("classes", ("compare",), _COUNT, "N", "Use the first N classes of both."),

    _value("axis", ROW_JOBS, values.integer(), "A", "The class axis.", -1),
    _value("temperature", ROW_JOBS, _POSITIVE, "T", "Divide the logits by T.", 1.0),
    _value("softcap", ROW_JOBS, _POSITIVE, "C", "Use C * tanh(x / C) for each logit x."),
    _flag("from_probs", ROW_JOBS, "The stored values are probabilities."),
    _value("ignore_index", SCORES, values.integer(), "I", "Ignore rows with this label.", -100),
    _input("mask", SCORES, "Ignore rows where this is 0."),
    _flag("shift", SCORES, "Score position i against label i + 1."),
    _value("worst", SCORES, values.integer(0, MAX_WORST), "N", "List the N highest rows."),
    Option("plot", SCORES, "output", values.picture, "FILE", "Draw the rows' values: PNG, SVG or PDF."),

    _value("dtype", JOBS, values.float_name, "float16|bfloat16|float32|float64", "Of every float output."),
    _choice("backend", JOBS, MODULES, "What computes.  [default: cpu]"),
    _free(_value("device", JOBS, values.integer(0, 1023), "N", "Which of the backend's devices.", 0)),
    _free(_value("threads", JOBS, values.integer(1, 4096), "N", "[default: the usable cores]")),
    _free(_value("memory", JOBS, values.size, "SIZE", "The bound on one process's buffers.", "512MiB")),
    _value("chunks", JOBS, values.chunk_sizes, "64,-1", "Chunks of Zarr outputs; -1 is a whole axis."),
    _choice("compression", JOBS, ("none", "zstd", "lz4"), "Of Zarr outputs."),
    _choice("zarr_format", JOBS, (2, 3), "Of Zarr outputs."),
    _flag("overwrite", JOBS, "Replace existing outputs.", False),
    _flag("resume", JOBS, "Continue an interrupted job.", False),
    _flag("strict", JOBS, "Fail on a warning, and publish nothing.", False),
    _flag("dry_run", JOBS, "Check the inputs, print the plan and write nothing.", False),
    _free(_many("fail_if", JOBS, values.condition, "KEY>X", "Exit with 3 if this holds of the summary.")),
    _free(_value("scheduler", JOBS, values.text, "ADDRESS", "Run on this Dask cluster.")),
    _flag("json", JOBS, "Print the summary as one JSON object.", False),
    _flag("quiet", JOBS, "Show no progress.", False),
)
# fmt: on
LAYOUT_OPTIONS = ("chunks", "compression", "zarr_format")

COMMON_KEYS = ("seconds", "bytes_read", "bytes_written", "blocks", "blocks_resumed", "missing_chunks")
ROW_KEYS = (*COMMON_KEYS, "rows", "classes", "nonfinite")
KL_KEYS = ("kl_mean", "kl_stderr", "kl_median", "kl_p99", "kl_max", "top1_agreement")
# What --fail-if can ask about.
NUMERIC_KEYS = {
    "softmax": ROW_KEYS,
    "loss": (*ROW_KEYS, "ignored", "loss_sum", "weight_sum", "loss_mean", "perplexity", "accuracy"),
    "compare": (*ROW_KEYS, "ignored", *KL_KEYS, "reference_perplexity", "candidate_perplexity"),
    "update": (*COMMON_KEYS, "tensors", "elements"),
}


def options_of(command: str) -> dict[str, Option]:
    """`run` has those that all jobs share."""
    return {o.name: o for o in OPTIONS if (o.commands == JOBS if command == "run" else command in o.commands)}


def unknown(what: str, key: Any, known: Iterable[str]) -> UsageError:
    from difflib import get_close_matches

    known = list(known)
    nearest = get_close_matches(str(key), known, 1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"use one of {', '.join(known)}"
    return UsageError(f"unknown {what} {key}; {hint}")


def parse_values(command: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are given, by name. None stands for an absent one."""
    declared, parsed = options_of(command), {}
    for name, value in given.items():
        if name not in declared:
            raise unknown(f"{command} option", name, declared)
        if value is not None:
            try:
                parsed[name] = declared[name].parse(value)
            except ValueError as error:
                raise UsageError(f"{declared[name].spelling} must be {error}, not {value!r:.80}") from None
    return parsed


def parse_options(command: str, given: Mapping[str, Any]) -> Options:
    """All of a job's options, checked as far as can be without opening its inputs."""
    declared = options_of(command)
    defaults = {name: option.default for name, option in declared.items()}
    parsed = defaults | parse_values(command, defaults) | parse_values(command, given)
    for name, option in declared.items():
        if parsed[name] is None and (option.kind == "argument" or name == "op"):
            raise UsageError(f"{command} needs {option.spelling} {option.metavar}".rstrip())
    options = Options(command=command, **parsed)
    if problem := _conflict(options):
        raise UsageError(problem)
    for condition in options.fail_if:
        if condition.key not in NUMERIC_KEYS[command]:
            raise unknown("--fail-if key", condition.key, NUMERIC_KEYS[command])
    return options


def _conflict(o: Options) -> str | None:
    if o.command == "softmax" and o.output is None and o.indices is None:
        return "softmax has nothing to write; give -o or --indices"
    if o.command == "loss" and o.from_probs and o.backprop is not None:
        return "--from-probs excludes --backprop, which is a gradient with respect to logits"
    if o.command == "compare" and o.labels is None and any("perplexity" in c.key for c in o.fail_if):
        return "--fail-if on a perplexity needs --labels"
    if o.command != "update":
        return None
    if o.in_place == (o.output is not None):
        return "update needs either -o or --in-place, and not both"
    if o.op == "lerp" and o.scale is None:
        return "--op lerp needs --scale, the share of UPDATE in the result"
    layout = next((name for name in LAYOUT_OPTIONS if o.in_place and getattr(o, name) is not None), None)
    return layout and f"--in-place keeps the layout of PARAMS; drop --{layout.replace('_', '-')}, or use -o"
