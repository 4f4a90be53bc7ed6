"""The commands, built from the declared options."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import click

from xentcli.cli import actions
from xentcli.cli.console import Console
from xentcli.cli.plain_line import SHORT
from xentcli.options.common import RunOptions
from xentcli.options.jobs import JOBS
from xentcli.options.option import Option
from xentcli.printable import printable
from xentcli.stores.io.failures import named_failure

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
    "merge": (
        "Average many arrays or checkpoints, or add their weighted differences to a base.",
        "xent merge 'step-*' -o soup/",
        "xent merge maths/ code/ --base pretrained/ --weights 0.6,0.4 -o both/",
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


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # This is where --help and --version print.
        with named_failure("standard output"):
            return super().parse_args(ctx, args)


class _Group(_Command, click.Group):
    pass


def _completer(option: Option[Any] | None) -> Callable[[click.Context, click.Parameter, str], Any]:
    def completer(context: click.Context, parameter: click.Parameter, typed: str) -> Any:
        from xentcli.cli.completion import complete

        return complete(option, context, typed)

    return completer


def _parameter(option: Option[Any]) -> click.Parameter:
    complete = _completer(option)
    if option.kind == "argument":
        count = -1 if option.takes_several else 1
        return click.Argument([option.name], required=True, nargs=count, shell_complete=complete)
    names = [*filter(None, [SHORT.get(option.name)]), option.spelling]
    if option.kind == "flag":
        return click.Option(names, is_flag=True, help=option.help)
    text = option.help + ("" if option.default in (None, (), {}) else f"  [default: {option.default}]")
    return click.Option(
        names, metavar=option.metavar, help=text, multiple=option.repeats, shell_complete=complete
    )


def _command(name: str, callback: Callable[..., None], parameters: list[click.Parameter]) -> click.Command:
    text, *examples = HELP[name]
    # \b keeps click from rewrapping the paragraph.
    epilog = "\b\nExample:\n" + "\n".join(f"  {example}" for example in examples)
    return _Command(
        name, callback=click.pass_obj(callback), params=parameters, help=text, short_help=text, epilog=epilog
    )


def build() -> click.Group:
    shared = RunOptions.declared()
    config = click.Argument(["config"], shell_complete=_completer(None))
    tensors = click.Argument(["tensor"], nargs=-1, shell_complete=_completer(None))
    commands = [
        _command(job, partial(actions.job, job), list(map(_parameter, JOBS[job].declared().values())))
        for job in JOBS
    ]
    commands.append(_command("run", actions.run, [config, *map(_parameter, shared.values())]))
    shown = [_parameter(shared[name]) for name in ("json", "quiet")]
    commands.append(_command("info", actions.info, [tensors, *shown]))
    group = _Group(
        "xent",
        commands,
        help="Softmax, cross-entropy, KL and parameter updates over tensors larger than memory.",
        epilog="\b\nExample:\n  xent loss logits.npy labels.npy",
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    return click.version_option(package_name="xentcli", prog_name="xent")(group)


def dispatch(console: Console) -> int:
    """Runs the command line's command. The exit status is returned, unless an error carries it."""
    try:
        return int(build().main(prog_name="xent", obj=console, standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        message = printable(error.format_message())
        if message.startswith("Got unexpected extra argument"):
            message += "; if the shell expanded a pattern, put it in quotes"
        with suppress(OSError):
            click.UsageError(message, error.ctx).show()
        console.fail_in_json(message)
        return error.exit_code
