"""The one declaration of a row job's constants, arrays, state, columns and totals.

`generate.py` turns it into C for the CPU core and for the devices, and `formulas.h` gives each
name its formula. The build runs this file, so it imports only the standard library.
"""

from enum import IntFlag, auto
from functools import cache
from typing import Annotated, Literal, NamedTuple, TypeAlias, get_args, get_type_hints

TargetKind: TypeAlias = Literal["none", "sparse", "dense", "reference", "top_k"]

# Kernels know an element type by its position here.
FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
INTEGER_TYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
TYPES = FLOAT_TYPES + INTEGER_TYPES
CLASS_TYPES = ("int32", "uint8", "uint16")
# Pads each row of `listed_classes`; it sorts after every class.
NO_CLASS = 2**31 - 1
# By how much probabilities may miss a sum of 1, as they do once rounded to a byte or to two decimals.
SUM_TOLERANCE = 0.05


class Has(IntFlag):
    """What a job has. Kernels branch on these, so whatever a job lacks costs it nothing."""

    TARGET = auto()  # there is a target of any kind, so rows have a value
    LOSS = auto()  # the target is sparse or dense labels
    DENSE = auto()
    SOFT = auto()  # more than one class has a target: dense labels, or smoothing
    DIVERGENCE = auto()  # the target is one of the next two
    REFERENCE = auto()  # a second tile of logits
    LISTED = auto()  # a reference's top k
    LABELS = auto()  # there are sparse labels, as the target or beside a reference
    FROM_PROBS = auto()  # the stored values are probabilities
    CLASS_SUMS = auto()
    RANK = auto()
    PULLS = auto()  # the divergence has no chain rule, and also sums its pulls (see "Compared")
    SUMMED_GRADIENT = auto()  # the divergence's gradient needs the row's sums


NOTHING = Has(0)
TARGETS: dict[TargetKind, Has] = {
    "none": NOTHING,
    "sparse": Has.TARGET | Has.LOSS | Has.LABELS,
    "dense": Has.TARGET | Has.LOSS | Has.DENSE | Has.SOFT,
    "reference": Has.TARGET | Has.DIVERGENCE | Has.REFERENCE,
    "top_k": Has.TARGET | Has.DIVERGENCE | Has.LISTED,
}


class Divergence(NamedTuple):
    """A sum of one term for each class. Its formulas are in divergences.h and numpy/divergences.py."""

    # Names its formulas, and its figures in the summary.
    key: str
    label: str
    # The chain rule: a tile adds its term as if it were one class, plus its own divergence times this side's
    # probability of the tile. Without such a rule, tiled rows are shown their tiles once more.
    chain: Literal["p", "q"] | None = None
    gradient_needs_sums: bool = True
    unit: str = "nats"

    @property
    def has(self) -> Has:
        pulls = NOTHING if self.chain else Has.PULLS
        return pulls | Has.SUMMED_GRADIENT if self.gradient_needs_sums else pulls


# The keys are the values of --divergence. Kernels know each by its position here.
DIVERGENCES = {
    "kl": Divergence("kl", "KL", chain="p", gradient_needs_sums=False),
    "reverse-kl": Divergence("reverse_kl", "reverse KL", chain="q"),
    "js": Divergence("js", "JS"),
    "tv": Divergence("tv", "TV", unit="probability"),
}


class Column(NamedTuple):
    """A value for each row. Its formula is `NAME_of` in formulas.h, and `NAME` in numpy/columns.py."""

    # "real" is the arithmetic's dtype. An "int32" column may also be given a uint8 or uint16 array.
    dtype: Literal["real", "int32"]
    doc: str
    # What the job must have for the column to mean anything.
    needs: Has = NOTHING
    # What the kernels must gather for this column's sake.
    gathers: Has = NOTHING
    # The targets with which `--write` offers it.
    writable: tuple[TargetKind, ...] = ()
    # Its values are class indices, so under --ome it is a label image.
    holds_classes: bool = False


ONE_MODEL: tuple[TargetKind, ...] = ("none", "sparse", "dense")

COLUMNS = {
    "value": Column("real", "the loss or divergence"),
    "predicted": Column(
        "int32", "the argmax; ties go to the lower class", writable=ONE_MODEL, holds_classes=True
    ),
    "logsumexp": Column("real", "the log of the sum of exp(z)", writable=ONE_MODEL),
    "confidence": Column("real", "the largest probability", writable=ONE_MODEL),
    "entropy": Column(
        "real", "the entropy of the softmax, in nats", gathers=Has.CLASS_SUMS, writable=ONE_MODEL
    ),
    "nll": Column("real", "minus the log of the label's probability", Has.LABELS),
    "rank": Column("int32", "how many classes come before the label", Has.LABELS, Has.RANK, ("sparse",)),
    "match": Column("int32", "1 if the argmax is the label, or the reference's argmax; else 0", Has.TARGET),
    "dense_weight": Column("real", "what the row adds to the sum of the weights", Has.DENSE),
    "brier": Column("real", "the sum of (p - y)^2", Has.LABELS, Has.CLASS_SUMS),
    "slope": Column("real", "d loss / d (1 / temperature)", Has.LOSS, Has.CLASS_SUMS),
    "curvature": Column("real", "d slope / d (1 / temperature)", Has.LOSS, Has.CLASS_SUMS),
    "reference_predicted": Column("int32", "the reference's argmax", Has.DIVERGENCE, holds_classes=True),
    "reference_nll": Column("real", "the reference's nll", Has.REFERENCE | Has.LABELS),
    "delta_p": Column(
        "real",
        "the candidate's probability of the label minus the reference's",
        Has.REFERENCE | Has.LABELS,
        writable=("reference",),
    ),
}

# Sums over all of a row's classes but the top one, for columns that gather CLASS_SUMS. Each has a
# `NAME_term` and a `NAME_moved` in formulas.h, and an entry of `CLASS_SUMS` in numpy/distribution.py.
CLASS_SUMS = ("gaps", "squared_gaps", "squares")


class Gathered(NamedTuple):
    """How kernels compute a total. For the row kinds, `NAME_term` in formulas.h is what one row adds."""

    kind: Literal["row sum", "row count", "output count"]
    needs: Has = NOTHING


class Totals(NamedTuple):
    """Sums over rows. Ignored rows are left out, except where they are what is counted."""

    value_sum: Annotated[float, Gathered("row sum", Has.TARGET)] = 0.0
    # The sum of sample weight * sum_c w_c * y_c, with class weights w and labels y.
    dense_weight_sum: Annotated[float, Gathered("row sum", Has.DENSE)] = 0.0
    nll_sum: Annotated[float, Gathered("row sum", Has.LABELS)] = 0.0
    reference_nll_sum: Annotated[float, Gathered("row sum", Has.REFERENCE | Has.LABELS)] = 0.0
    matches: Annotated[float, Gathered("row count", Has.TARGET)] = 0
    ignored: Annotated[float, Gathered("row count")] = 0
    # Rows whose value is NaN or infinite.
    nonfinite: Annotated[float, Gathered("row count")] = 0
    # Rows whose dense labels are neither all 0 nor a distribution.
    unnormalised: Annotated[float, Gathered("row count", Has.DENSE)] = 0
    # Finite values that became infinite in the output's dtype.
    overflowed: Annotated[float, Gathered("output count")] = 0
    # Non-zero values of a float16 gradient...
    nonzero: Annotated[float, Gathered("output count")] = 0
    # ...and those of them that rounding took away.
    rounded_away: Annotated[float, Gathered("output count")] = 0
    # Labels that are neither a class nor the ignored label, whatever their row's weight.
    stray_labels: Annotated[float, Gathered("row count", Has.LABELS)] = 0
    # Finite rows of stored probabilities that miss a sum of 1 by more than SUM_TOLERANCE.
    improper: Annotated[float, Gathered("row count", Has.FROM_PROBS)] = 0
    reference_improper: Annotated[float, Gathered("row count", Has.FROM_PROBS | Has.REFERENCE)] = 0

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*(a + b for a, b in zip(self, other, strict=True)))


@cache
def totals() -> dict[str, Gathered]:
    return {name: get_args(hint)[1] for name, hint in get_type_hints(Totals, include_extras=True).items()}


# Sums over segments of the rows, for standard errors, each with the features that it needs. `NAME_term` in
# formulas.h is what one row adds.
SEGMENT_SUMS = {
    "unweighted_loss": Has.LOSS,
    "divergence": Has.DIVERGENCE,
    "agreement": Has.DIVERGENCE,
    "nll_gap": Has.REFERENCE | Has.LABELS,
}


@cache
def segment_sums(has: int) -> tuple[str, ...]:
    return tuple(name for name, needs in SEGMENT_SUMS.items() if needs in Has(has))


# The members of the struct `Constants` and their C types; `protocol.constants` gives the values.
CONSTANTS = {
    "has": "int",
    "classes": "int",
    "strided": "int",
    "log": "int",
    "divergence": "int",
    "temperature": "real",
    "inverse_temperature": "real",
    "softcap": "real",
    "label_share": "real",  # 1 - smoothing
    "smoothing_share": "real",  # smoothing / classes
    "z_loss": "real",
    "beta": "real",
    "one_minus_beta": "real",
    "gradient_scale": "real",  # already divided by the temperature
    "sum_tolerance": "real",
}


class Operand(NamedTuple):
    """An array of a call. Its length is `outer * inner` times the size named here."""

    length: Literal["1", "width", "top_k", "listed"]
    types: tuple[str, ...]
    written: bool = False


# The arrays of `protocol.Tile` and `protocol.Rows`, but for the columns.
OPERANDS = {
    "logits": Operand("width", (*FLOAT_TYPES, "uint8", "uint16")),
    "other": Operand("width", (*FLOAT_TYPES, "uint8", "uint16")),
    "output": Operand("width", (*FLOAT_TYPES, "uint8"), written=True),
    "labels": Operand("1", INTEGER_TYPES),
    "weights": Operand("1", ("float64",)),
    "listed_classes": Operand("listed", ("int32",)),
    "listed_probabilities": Operand("listed", ("float64",)),
    "tail": Operand("1", ("float64",)),
    "reference_top": Operand("1", ("int32",)),
    "top_logits": Operand("top_k", ("real",), written=True),
    "top_indices": Operand("top_k", ("int32",), written=True),
}


class Field(NamedTuple):
    """A field of one of the C structs below."""

    c_type: str
    # Tiled rows keep the field between tiles if the job has all these features; None means never.
    kept: Has | None = NOTHING


# `reals`, `ints` and `flags` hold a value for each of a vector's rows on the CPU, and one on a device.
# A "logit" is a stored value after --from-probs and the softcap, but before the temperature.
STRUCTS: dict[str, dict[str, Field]] = {
    "Distribution": {
        "peak": Field("reals"),  # the largest stored value; a softcap could make its logit tie with others
        "top": Field("ints"),  # its class, the lowest of ties
        "shift": Field("reals"),  # the logit of that class
        "rest": Field("reals"),  # the sum of exp((logit - shift) / temperature) over the other classes
        "label_logit": Field("reals", Has.LABELS),
        "stored_sum": Field("reals", Has.FROM_PROBS),
        "log_sum": Field("reals", Has.REFERENCE),  # log(1 + rest); NaN in a non-finite row
    },
    "ClassSums": dict.fromkeys(CLASS_SUMS, Field("reals")),
    # With t = w * ((1 - smoothing) * y + smoothing / classes), sums over classes of:
    "Targets": {
        "mass": Field("reals"),  # t
        "half_gap": Field("reals"),  # t * (shift - logit) / 2
        "label_sum": Field("reals", Has.DENSE),  # abs(y), so that negative labels miss a sum of 1
        "label_weight": Field("reals", Has.DENSE),  # w * y
    },
    # A divergence's sums over classes. A pull is a term's derivative with respect to the model's log q.
    "Compared": {
        "value": Field("reals"),
        "top_pull": Field("reals", Has.PULLS),  # of the model's top class
        "other_pulls": Field("reals", Has.PULLS),
    },
    # What is known of a row, or of those of its classes that lie in one tile.
    "Row": {
        "label": Field("ints", None),  # -1 if there is none, or if it is no class
        "live": Field("flags", None),  # the row is not ignored
        "stray": Field("flags", None),  # its label is neither a class nor the ignored one
        "weight": Field("reals", None),
        "class_weight": Field("reals", None),  # of the label's class
        "tail": Field("reals", None),  # the probability that a top k leaves for the other classes
        "excess": Field("reals", None),  # how far the top k's probabilities sum past 1, or 0
        "surplus": Field("reals", None),  # the sum of p - q, which is 0 against a whole reference
        "reference_top": Field("ints", None),
        "model": Field("Distribution"),
        # The reference; with a top k, the model's classes that are not listed.
        "other": Field("Distribution", Has.DIVERGENCE),
        "sums": Field("ClassSums", Has.CLASS_SUMS),
        "targets": Field("Targets", Has.SOFT),
        "compared": Field("Compared", Has.DIVERGENCE),
        "stored_label": Field("reals", Has.RANK),  # the label's value as stored
        "rank": Field("ints", Has.RANK),
        "value": Field("reals", None),
    },
    # The bases and rounding errors that merging.h keeps beside a Row.
    "Carry": {
        "model_base": Field("reals"),
        "model_lost": Field("reals"),
        "other_base": Field("reals", Has.DIVERGENCE),
        "other_lost": Field("reals", Has.DIVERGENCE),
        "sums_lost": Field("ClassSums", Has.CLASS_SUMS),
        "targets_lost": Field("Targets", Has.SOFT),
        "compared_lost": Field("Compared", Has.PULLS),
    },
}


@cache
def state() -> dict[str, tuple[str, Has]]:
    """Maps a path like "row->model.rest" to the C type and needed features of each number kept."""

    def flattened(struct: str, prefix: str, needs: Has) -> dict[str, tuple[str, Has]]:
        fields: dict[str, tuple[str, Has]] = {}
        for name, (c_type, kept) in STRUCTS[struct].items():
            if kept is not None and c_type in STRUCTS:
                fields |= flattened(c_type, f"{prefix}{name}.", needs | kept)
            elif kept is not None:
                fields[prefix + name] = c_type, needs | kept
        return fields

    return flattened("Row", "row->", NOTHING) | flattened("Carry", "carry->", NOTHING)


@cache
def state_paths(has: Has) -> tuple[str, ...]:
    """Lists the numbers that such a job's tiled rows keep. With a top k, they also keep the listed logits."""
    return tuple(path for path, (_, needs) in state().items() if needs in has)
