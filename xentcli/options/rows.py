"""The options of softmax, loss and compare."""

from collections.abc import Iterator, Mapping

from xentcli.backends.schema import COLUMNS, DIVERGENCES, TargetKind
from xentcli.dtypes import FLOATS
from xentcli.options import values
from xentcli.options.common import Options
from xentcli.options.option import (
    HelpGroup,
    Option,
    argument,
    choice,
    flag,
    named_outputs,
    picture,
    several,
    tensor_input,
    tensor_output,
    value,
)
from xentcli.tensors import Destination

MAX_CLASSES = 2**31 - 1
MAX_WORST = 100_000
MAX_CANDIDATES = 64
POSITIVE = values.number(1e-30, 1e30)
COUNT = values.integer(1, MAX_CLASSES)
SEQUENCE_OUTPUTS = ("sequence_sum", "sequence_rows", "sequence_matches")
HEAD_GRADIENTS = ("head_backprop", "head_bias_backprop")


def _write(targets: tuple[TargetKind, ...], *others: str) -> Option[Mapping[str, Destination]]:
    """Offers the columns that the schema allows with these targets, and the other outputs."""
    columns = [name for name, column in COLUMNS.items() if set(targets) & set(column.writable)]
    return named_outputs(*columns, *others)


class RowOptions(Options):
    axis = value(values.axis, "A", "The class axis, by number or name, unless the file names one.", -1)

    _heads = HelpGroup.HEADS
    head = tensor_input("The input holds hidden states; this matrix or model makes them logits.")
    head_bias = tensor_input("A bias for the head, in place of its own.")
    final_norm = flag("The hidden states were saved before the model's final norm; apply it.")
    plain_head = flag("Use each head's matrix and bias alone, without the model's other steps.")

    _logits = HelpGroup.LOGITS
    temperature = value(POSITIVE, "T", "Divide the logits by T.", 1.0)
    softcap = value(POSITIVE, "C", "Use C * tanh(x / C) for each logit x.", None)
    from_probs = flag("The stored values are probabilities.")
    classes = value(COUNT, "N", "Use the first N classes alone, for a padded vocabulary.", None)
    missing = choice(("fill", "skip"), "Fill absent chunks of logits, or skip their rows.", None)

    _files = HelpGroup.FILES
    ome = flag("Write each Zarr output as an OME-Zarr image.")

    @property
    def models(self) -> list[str]:
        """The roles of the inputs that hold a model's logits or hidden states."""
        return ["logits"]

    @property
    def has_head(self) -> bool:
        return any(map(self.head_option, self.models))

    @property
    def needs_absolute_logits(self) -> bool:
        """Whether a result would change if the same number were added to all of a row's logits."""
        return bool(self.softcap) or "logsumexp" in self.outputs()

    def head_option(self, role: str) -> str | None:
        """The option that gives that input's head, if it holds hidden states."""
        return None if self.head is None else "head"

    def without_head(self, names: Mapping[str, str]) -> dict[str, str]:
        """Filters `names`, keyed by role, to the inputs that hold logits and not hidden states."""
        return {role: name for role, name in names.items() if not self.head_option(role)}

    def conflicts(self) -> Iterator[str]:
        if self.head_bias is not None and self.head is None:
            yield "--head-bias needs --head"
        for name in ("final_norm", "plain_head"):
            if getattr(self, name) and not self.has_head:
                yield f"--{name.replace('_', '-')} needs --head"
        if self.final_norm and self.plain_head:
            yield "--plain-head leaves out all of a model's norms, so it excludes --final-norm"
        if self.from_probs and self.has_head:
            yield "a head gives logits, so it excludes --from-probs"


class ScoreOptions(RowOptions):
    """The options of the commands that give each row a score: its loss, or its divergence."""

    backprop: Option[Destination | None]
    write: Option[Mapping[str, Destination]]

    _rows = HelpGroup.ROWS
    shift = flag("Score position i against label i + 1.")
    mask = tensor_input("Ignore rows where this is 0.")
    label_mask = tensor_input("Ignore rows whose label has a 0 here; it shifts with the labels.")
    ignore_index = value(values.integer(), "I", "Ignore rows with this label.", -100)

    _score = HelpGroup.SCORE
    reduction = choice(("sum", "mean"), "The total whose gradients are written.", "sum")

    _reports = HelpGroup.REPORTS
    worst = value(values.integer(0, MAX_WORST), "N", "List the N highest rows.", 0)
    per_file = flag("Report the means of each file of a pattern.")
    plot = picture("Draw the rows' values")
    head_backprop = tensor_output("Write the gradient with respect to the head's matrix.")
    head_bias_backprop = tensor_output("Write the gradient with respect to the head's bias.")

    @property
    def sums_sequences(self) -> bool:
        return not self.write.keys().isdisjoint(SEQUENCE_OUTPUTS)

    @property
    def head_gradients(self) -> list[str]:
        """The names of the head's gradients that were asked for."""
        return [name for name in HEAD_GRADIENTS if getattr(self, name) is not None]

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        for name in () if self.head_option("candidate") else self.head_gradients:
            needed = "--head or --candidate-head" if self.command == "compare" else "--head"
            yield f"--{name.replace('_', '-')} needs {needed}"
        if self.from_probs and self.backprop is not None:
            yield "--from-probs excludes --backprop, which is a gradient with respect to logits"


class SoftmaxOptions(RowOptions):
    command = "softmax"

    logits = argument()
    output = tensor_output("Write the probabilities.")
    log = flag("Write their logarithms.")
    top_k = value(COUNT, "K", "Keep the K largest of each row, largest first.", None)
    indices = tensor_output("Write the classes of the top K, or else the argmax.")
    write = _write(("none",))

    _files = HelpGroup.FILES
    indices_dtype = choice(("uint8", "uint16", "int32"), "The dtype of the indices.", "int32")
    dtype = choice((*FLOATS, "uint8"), "The dtype of float outputs; uint8 writes round(255 p).", None)

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not self.outputs():
            yield "softmax has nothing to write; give -o, --indices or --write"
        if self.dtype == "uint8" and self.log:
            yield "--dtype uint8 holds probabilities from 0 to 1, so it excludes --log"
        if self.indices_dtype != "int32" and self.indices is None:
            yield "--indices-dtype needs --indices"


class LossOptions(ScoreOptions):
    command = "loss"

    logits = argument()
    labels = argument()
    output = tensor_output("Write each row's loss.")
    backprop = tensor_output("Write the gradient with respect to the logits.")

    _score = HelpGroup.SCORE
    class_weights = tensor_input("One weight for each class.")
    sample_weights = tensor_input("One weight for each row; 0 ignores it.")
    label_smoothing = value(values.number(0, 1), "E", "Spread this share of each label evenly.", 0.0)
    z_loss = value(values.number(0, 1e30), "L", "Add L * logsumexp^2 to each row.", 0.0)

    _reports = HelpGroup.REPORTS
    top_k = value(COUNT, "K", "Report how often the label is among the K likeliest classes.", None)
    per_class = flag("Report each class's precision, recall, Dice, IoU and loss.")
    calibration = flag("Report the calibration error, Brier score and mean entropy.")
    fit_temperature = flag("Find the temperature of least mean loss, and use it.")
    write = _write(("sparse", "dense"), *SEQUENCE_OUTPUTS, "confusion")

    @property
    def needs_absolute_logits(self) -> bool:
        return bool(self.z_loss) or super().needs_absolute_logits

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not self.per_class and any(condition.key == "foreground_dice" for condition in self.fail_if):
            yield "--fail-if on foreground_dice needs --per-class"
        if self.fit_temperature and self.temperature != 1:
            yield "--fit-temperature finds the temperature itself; drop --temperature"
        if self.fit_temperature and self.z_loss:
            yield "with --z-loss the loss may have several minima; fit without it, then give --temperature"


class CompareOptions(ScoreOptions):
    command = "compare"

    reference = argument()
    candidate = several(argument(), values.one_or_more())
    output = tensor_output("Write each row's divergence.")
    labels = tensor_input("Also report both perplexities on these labels.")
    backprop = tensor_output("Write the gradient with respect to the candidate.")

    _heads = HelpGroup.HEADS
    reference_head = tensor_input("As --head, for REFERENCE alone.")
    candidate_head = several(
        tensor_input("As --head, for the candidates alone: once for all, or once for each."),
        values.one_or_more(rank=2),
    )

    _score = HelpGroup.SCORE
    divergence = choice(DIVERGENCES, "How REFERENCE and CANDIDATE are compared.", "kl")
    beta = value(values.number(0, 1), "B", "The reference's weight in the mixture of js.", 0.5)
    reference_indices = tensor_input("REFERENCE holds the log-probabilities of these K classes.")
    tail = choice(("bucket", "renormalise"), "Pool the unlisted classes, or leave them out.", "bucket")

    _reports = HelpGroup.REPORTS
    write = _write(("reference",), *SEQUENCE_OUTPUTS)

    @property
    def candidates(self) -> list[str]:
        """The candidates' roles: "candidate" for a lone one, or else "candidate[0]" and so on."""
        if not isinstance(self.candidate, values.Tensors):
            return ["candidate"]
        return [f"candidate[{number}]" for number in range(len(self.candidate))]

    @property
    def models(self) -> list[str]:
        return ["reference", *self.candidates]

    def head_option(self, role: str) -> str | None:
        kind = role.partition("[")[0]
        if isinstance(given := getattr(self, f"{kind}_head"), values.Tensors):
            return role.replace(kind, f"{kind}_head")
        if given is not None:
            return f"{kind}_head"
        is_top_k = role == "reference" and self.reference_indices is not None
        return None if is_top_k else super().head_option(role)

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        yield from self._conflicts_of_candidates()
        is_top_k = self.reference_indices is not None
        if self.head is not None and not (self.reference_head is None and self.candidate_head is None):
            yield "--head is for both inputs, so it excludes --reference-head and --candidate-head"
        if is_top_k and self.reference_head is not None:
            yield "with --reference-indices the reference holds log-probabilities; drop --reference-head"
        if self.tail != "bucket" and not is_top_k:
            yield "--tail is for a reference's top k; add --reference-indices"
        if self.tail != "bucket" and self.divergence != "kl":
            yield f"--tail renormalise is for --divergence kl alone; drop it for {self.divergence}"
        if is_top_k and self.temperature != 1 and self.tail == "bucket":
            remedy = "add --tail renormalise" if self.divergence == "kl" else "drop --temperature"
            yield f"a top k does not tell what its tail becomes under --temperature; {remedy}"
        if self.beta != 0.5 and self.divergence != "js":
            yield "--beta needs --divergence js"
        if self.beta in (0, 1):
            yield f"js is always 0 at --beta {self.beta:g}; give a number between 0 and 1"
        for name, own in DIVERGENCES.items():
            for key in (condition.key for condition in self.fail_if if name != self.divergence):
                if key.rpartition("_")[0] == own.key:
                    yield f"--fail-if on {key} needs --divergence {name}"
        if "delta_p" in self.write and is_top_k:
            yield "a top k may not list the label, so with --reference-indices there is no delta_p to write"
        if "delta_p" in self.write and self.labels is None:
            yield "writing delta_p needs --labels"

    def _conflicts_of_candidates(self) -> Iterator[str]:
        count = len(self.candidates)
        if count > MAX_CANDIDATES:
            yield f"{count} candidates are more than the limit of {MAX_CANDIDATES}; put a pattern in quotes"
        if isinstance(heads := self.candidate_head, values.Tensors) and len(heads) != count:
            yield (
                f"--candidate-head names {len(heads)} heads for {count} candidate{'s' * (count > 1)}; "
                "give one for all, or one for each"
            )
        for name in self.outputs() if count > 1 else ():
            if name != "plot":
                spelling = "--write" if name in self.write else self.declared()[name].spelling
                yield f"{spelling} is for a lone candidate; drop it, or compare them one at a time"
        for condition in self.fail_if if count == 1 else ():
            if condition.key.startswith("difference"):
                yield f"--fail-if on {condition.key} needs several candidates"
