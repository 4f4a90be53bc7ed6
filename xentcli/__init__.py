"""Softmax, cross-entropy, KL and parameter updates over tensors larger than memory.

Each function takes its command's arguments by position and its options as keywords. An input is a
path or an array. An output is a path, an array to fill, or True for a new array. The result has the
summary's keys as attributes, and the outputs under their option names.
"""

from typing import TYPE_CHECKING, Any

from xentcli.errors import XentError

if TYPE_CHECKING:
    from xentcli.ops.perform import Result

__all__ = ["XentError", "compare", "loss", "run", "softmax", "update"]


def _call(command: str, given: dict[str, Any]) -> "Result":
    # Imported here, so that the command can set up its process before NumPy loads.
    from xentcli.engine.job import Observer
    from xentcli.ops.perform import Result, check_thresholds, perform
    from xentcli.options.declared import parse_options

    options = parse_options(command, given)
    summary, outputs = perform(options, Observer())
    check_thresholds(options, summary)
    return Result(**summary, **outputs)


def softmax(logits: Any, **options: Any) -> "Result":
    """exp(z - logsumexp(z)) along the class axis, in the shape and dtype of the logits.

    >>> softmax([[0.0, 0.0]], output=True).output
    array([[0.5, 0.5]])
    """
    return _call("softmax", options | {"logits": logits})


def loss(logits: Any, labels: Any, **options: Any) -> "Result":
    """logsumexp(z) - z[label] for each row; labels are class numbers, or rows like the logits'.

    >>> result = loss([[20.0, 0.0]], [0], backprop=True)
    >>> f"{result.loss_mean:.7e}", result.backprop.shape
    ('2.0611536e-09', (1, 2))
    """
    return _call("loss", options | {"logits": logits, "labels": labels})


def update(params: Any, update: Any, **options: Any) -> "Result":
    """assign, add, sub or lerp, for arrays of one shape or for checkpoints member by member.

    >>> update([1.0, 2.0], [10.0, 10.0], op="sub", scale=0.5, output=True).output
    array([-4., -3.])
    """
    return _call("update", options | {"params": params, "update": update})


def compare(reference: Any, candidate: Any, **options: Any) -> "Result":
    """KL(reference || candidate) in nats for each row of two tensors of logits.

    >>> compare([[2.0, 3.0]], [[2.0, 3.0]]).kl_mean
    0.0
    """
    return _call("compare", options | {"reference": reference, "candidate": candidate})


def run(config: Any, **options: Any) -> "Result":
    """The steps of a TOML or YAML file; `steps` lists their summaries. Options override the file."""
    from xentcli.cli.config import read_config
    from xentcli.engine.job import Observer
    from xentcli.ops.perform import Result
    from xentcli.ops.run import Run

    return Result(**Run(read_config(config, options), Observer()).perform())
