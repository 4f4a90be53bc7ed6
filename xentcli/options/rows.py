"""The options of softmax, loss and compare."""

from collections.abc import Iterator

from xentcli.options import values
from xentcli.options.common import Options
from xentcli.options.option import Option, argument, choice, flag, tensor_input, tensor_output, value

MAX_CLASSES = 2**31 - 1
MAX_WORST = 100_000
POSITIVE = values.number(1e-30, 1e30)
COUNT = values.integer(1, MAX_CLASSES)


class RowOptions(Options):
    axis = value(values.integer(), "A", "The class axis.", -1)
    temperature = value(POSITIVE, "T", "Divide the logits by T.", 1.0)
    softcap = value(POSITIVE, "C", "Use C * tanh(x / C) for each logit x.", None)
    from_probs = flag("The stored values are probabilities.")


class ScoreOptions(RowOptions):
    """Of the commands that give each row a score: its loss, or its KL."""

    ignore_index = value(values.integer(), "I", "Ignore rows with this label.", -100)
    mask = tensor_input("Ignore rows where this is 0.")
    shift = flag("Score position i against label i + 1.")
    worst = value(values.integer(0, MAX_WORST), "N", "List the N highest rows.", 0)
    plot: Option[str | None] = Option(
        "output", values.picture, None, "FILE", "Draw the rows' values: PNG, SVG or PDF."
    )


class SoftmaxOptions(RowOptions):
    command = "softmax"

    logits = argument(values.tensor)
    output = tensor_output("Write the probabilities.")
    log = flag("Write their logarithms.")
    top_k = value(COUNT, "K", "Keep the K largest of each row, largest first.", None)
    indices = tensor_output("Write the classes of the top K, or without --top-k the argmax.")

    def conflicts(self) -> Iterator[str]:
        if not self.outputs():
            yield "softmax has nothing to write; give -o or --indices"


class LossOptions(ScoreOptions):
    command = "loss"

    logits = argument(values.tensor)
    labels = argument(values.tensor)
    output = tensor_output("Write each row's loss.")
    backprop = tensor_output("Write the gradient with respect to the logits.")
    reduction = choice(("sum", "mean"), "The total that --backprop differentiates.", "sum")
    class_weights = tensor_input("One weight for each class.")
    sample_weights = tensor_input("One weight for each row; 0 ignores it.")
    label_smoothing = value(values.number(0, 1), "E", "Share spread over all classes.", 0.0)
    z_loss = value(values.number(0, 1e30), "L", "Add L * logsumexp^2 to each row.", 0.0)

    def conflicts(self) -> Iterator[str]:
        if self.from_probs and self.backprop is not None:
            yield "--from-probs excludes --backprop, which is a gradient with respect to logits"


class CompareOptions(ScoreOptions):
    command = "compare"

    reference = argument(values.tensor)
    candidate = argument(values.tensor)
    output = tensor_output("Write each row's KL divergence.")
    labels = tensor_input("Also report both perplexities on these labels.")
    classes = value(COUNT, "N", "Use the first N classes of both.", None)
