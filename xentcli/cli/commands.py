"""The commands, built from the declared options."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import click
import cloup
from click.shell_completion import CompletionItem

from xentcli.cli.console import Console
from xentcli.cli.job import SHORT, perform_job
from xentcli.cli.terminal import show, watching
from xentcli.ops.config import read_config
from xentcli.ops.info import info
from xentcli.ops.run import Run
from xentcli.ops.table import JOBS, fail_if_keys
from xentcli.options.common import Options, RunOptions
from xentcli.options.option import HelpGroup, Option
from xentcli.printable import printable
from xentcli.stores.io.failures import named_failure

HELP = {
    "softmax": (
        "Write probabilities, their logarithms, the top K or the argmax.",
        "xent softmax logits.zarr -o probabilities.zarr",
        "xent softmax volume.zarr --axis 0 --indices classes.npy",
        "xent softmax hidden_states.npy --head model/ --top-k 20 -o top.npy --indices ids.npy",
    ),
    "loss": (
        "Score logits against sparse or dense labels, and write the gradient.",
        "xent loss logits.npy labels.npy -o loss.npy --backprop gradient.zarr",
        "xent loss 'logits_*.npy' 'ids_*.npy' --shift --mask 'mask_*.npy'",
        "xent loss hidden_states.npy ids.npy --head model/ --shift",
    ),
    "fit": (
        "Train a linear head on stored features: multinomial logistic regression.",
        "xent fit embeddings.npy labels.npy -o head.safetensors",
        "xent fit 'states_*.npy' 'ids_*.npy' --shift --l2 100 -o head.zarr --plot fit.png",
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
        "Measure KL(REFERENCE || CANDIDATE), or another divergence, for each row of two models' logits.",
        "xent compare full.npy int8.npy --labels ids.npy --fail-if 'kl_mean>0.01'",
        "xent compare big.npy small.npy --reference-head big/ --candidate-head small/",
        "xent compare full.npy int8.npy int6.npy int4.npy --head model/ --plot ranking.png",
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


class _Command(cloup.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # This is where --help and --version print.
        with named_failure("standard output"):
            return super().parse_args(ctx, args)


class _Group(_Command, cloup.Group):
    pass


def _complete(
    option: Option[Any] | None, context: click.Context, parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    """What a shell offers when Tab is pressed. `option` is None for the paths of `run` and `info`."""
    if option is None or option.is_path:
        return [CompletionItem(typed, type="file")]
    if option.name == "fail_if":
        commands = [context.command.name] if context.command.name in JOBS else JOBS
        words = sorted({key for command in commands for key in fail_if_keys(command)})
    else:
        words = [f"{name}=" if option.kind == "outputs" else name for name in option.choices]
    return [CompletionItem(word) for word in words if word.startswith(typed)]


def _parameters(options: type[Options]) -> Iterator[click.Parameter]:
    groups = {group: cloup.OptionGroup(group.value) for group in HelpGroup}
    for option in sorted(options.declared().values(), key=lambda each: list(groups).index(each.help_group)):
        complete = partial(_complete, option)
        if option.kind == "argument":
            count = -1 if option.takes_several else 1
            yield cloup.Argument([option.name], required=True, nargs=count, shell_complete=complete)
            continue
        has_default = option.kind == "value" and option.default not in (None, "") and "[" not in option.help
        repeats = option.kind in ("many", "outputs")
        yield cloup.Option(
            [*filter(None, [SHORT.get(option.name)]), option.spelling],
            group=groups[option.help_group],
            is_flag=option.kind == "flag" or None,
            multiple=option.repeats,
            metavar=option.metavar,
            help=option.help + " Repeatable." * repeats + f"  [default: {option.default}]" * has_default,
            shell_complete=complete,
        )


def _run(console: Console, config: str, **given: Any) -> None:
    parsed = read_config(config, given)
    with watching(console, parsed.options) as terminal:
        Run(parsed, terminal).perform()


def _info(console: Console, tensor: tuple[str, ...] = (), **_: bool) -> None:
    show(console, info(tensor))


def _command(name: str, action: Callable[..., None], parameters: list[click.Parameter]) -> click.Command:
    @click.pass_obj
    def callback(console: Console, /, **values: Any) -> None:
        # Click puts these in for an option that is absent.
        action(console, **{key: value for key, value in values.items() if value not in (None, False, ())})

    text, *examples = HELP[name]
    # \b keeps click from rewrapping the paragraph.
    described = f"{text}\n\n\b\nExample:\n" + "\n".join(f"  {example}" for example in examples)
    return _Command(name, callback=callback, params=parameters, help=described, short_help=text)


def build() -> click.Group:
    config = cloup.Argument(["config"], shell_complete=partial(_complete, None))
    tensors = cloup.Argument(["tensor"], nargs=-1, shell_complete=partial(_complete, None))
    shown = [each for each in _parameters(RunOptions) if each.name in ("json", "quiet")]
    commands = [
        *(_command(job, partial(perform_job, job), list(_parameters(JOBS[job]))) for job in JOBS),
        _command("run", _run, [config, *_parameters(RunOptions)]),
        _command("info", _info, [tensors, *shown]),
    ]
    group = _Group(
        "xent",
        commands=commands,
        help="Softmax, cross-entropy, KL and parameter updates over tensors larger than memory.",
        epilog="\b\nExample:\n  xent loss logits.npy labels.npy",
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    return click.version_option(package_name="xentcli", prog_name="xent")(group)


def dispatch(console: Console) -> int:
    """Runs the command and returns its exit status. A failed job raises instead."""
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
