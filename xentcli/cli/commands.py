"""The commands, built from the declared options."""

from contextlib import closing
from functools import partial
from typing import Any

import click

from xentcli.cli.terminal import Terminal
from xentcli.options.common import RunOptions
from xentcli.options.jobs import JOBS
from xentcli.options.option import Option

SHORT = {"output": "-o", "quiet": "-q"}
HELP = {
    "softmax": (
        "Write probabilities, their logarithms, the top K or the argmax.",
        "xent softmax logits.zarr -o probabilities.zarr",
        "xent softmax volume.zarr --axis 0 --indices classes.npy",
    ),
    "loss": (
        "Score logits against sparse or dense labels, and write the gradient.",
        "xent loss logits.npy labels.npy -o loss.npy --backprop gradient.zarr",
        "xent loss 'logits_*.npy' 'ids_*.npy' --shift --mask 'mask_*.npy'",
    ),
    "update": (
        "Assign, add, subtract or interpolate arrays or whole checkpoints.",
        "xent update params.npy gradient.npy --op sub --scale 0.1 --in-place",
        "xent update model_a/ model_b/ --op lerp --scale 0.5 -o average/",
    ),
    "compare": (
        "Measure KL(REFERENCE || CANDIDATE) for each row of two models' logits.",
        "xent compare full.npy int8.npy --labels ids.npy --fail-if 'kl_mean>0.01'",
    ),
    "run": (
        "Run the steps of a TOML or YAML file. Options override the file's.",
        "xent run nightly.toml --resume",
    ),
    "info": (
        "Describe tensors, or without any the backends.",
        "xent info model.safetensors logits.zarr",
    ),
}


def _parameter(option: Option[Any]) -> click.Parameter:
    if option.kind == "argument":
        return click.Argument([option.name])
    names = [*filter(None, [SHORT.get(option.name)]), option.spelling]
    if option.kind == "flag":
        return click.Option(names, is_flag=True, help=option.help)
    default = "" if option.default in (None, (), {}) else f"  [default: {option.default}]"
    return click.Option(
        names, metavar=option.metavar, help=option.help + default, multiple=option.kind in ("many", "outputs")
    )


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (None, False, ())}


def _job(command: str, **values: Any) -> None:
    from xentcli.ops.perform import check_thresholds, perform
    from xentcli.ops.table import parse_options

    options = parse_options(command, _given(values))
    with closing(Terminal(command, options.json, options.quiet)) as terminal:
        summary, _ = perform(options, terminal)
        if options.dry_run:
            terminal.show(summary)
    check_thresholds(options, summary)


def _run(config: str, **values: Any) -> None:
    from xentcli.cli.config import read_config
    from xentcli.ops.run import Run

    parsed = read_config(config, _given(values))
    as_json, quiet = (any(getattr(step.options, flag) for step in parsed.steps) for flag in ("json", "quiet"))
    with closing(Terminal("run", as_json, quiet)) as terminal:
        Run(parsed, terminal).perform()


def _info(tensor: tuple[str, ...], json: bool, quiet: bool) -> None:
    from xentcli.ops.info import info

    Terminal("info", json, quiet).show(info(tensor))


def _command(name: str, callback: Any, parameters: list[click.Parameter]) -> click.Command:
    text, *examples = HELP[name]
    # \b keeps click from rewrapping the paragraph.
    epilog = "\b\nExample:\n" + "\n".join(f"  {example}" for example in examples)
    return click.Command(
        name, callback=callback, params=parameters, help=text, short_help=text, epilog=epilog
    )


def build() -> click.Group:
    shared = RunOptions.declared()
    commands = [
        _command(job, partial(_job, job), list(map(_parameter, JOBS[job].declared().values())))
        for job in JOBS
    ]
    commands.append(_command("run", _run, [click.Argument(["config"]), *map(_parameter, shared.values())]))
    shown = [_parameter(shared[name]) for name in ("json", "quiet")]
    commands.append(_command("info", _info, [click.Argument(["tensor"], nargs=-1), *shown]))
    group = click.Group(
        "xent",
        commands,
        help="Softmax, cross-entropy, KL and parameter updates over tensors larger than memory.",
        epilog="\b\nExample:\n  xent loss logits.npy labels.npy",
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    return click.version_option(package_name="xentcli", prog_name="xent")(group)
