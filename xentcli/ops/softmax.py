"""Softmax, log-softmax, top-k and argmax."""

from typing import Any

from xentcli.dtypes import INT32
from xentcli.errors import BadInputError
from xentcli.ops.rows.job import ROW_NUMBERS, RowJob, Wiring
from xentcli.ops.rows.pairing import Pairing
from xentcli.stores.boxes import Shape


class SoftmaxJob(RowJob):
    roles = ("logits",)

    def constants(self) -> dict[str, Any]:
        return {"log": self.options.log}

    def wire(self, pairing: Pairing, shape: Shape) -> Wiring:
        logits, top_k = pairing.sources["logits"], self.options.top_k
        if top_k and top_k > self.classes:
            raise BadInputError(
                f"--top-k is {top_k}, but {logits.name} has {self.classes} classes on axis {self.axis}; "
                "lower it"
            )
        output = self.sink(pairing, "output", self.output_dtype(logits.dtype), top_k or self.classes)
        wiring = Wiring({"logits": logits}, class_sink=self.sink(pairing, "indices", INT32, top_k))
        return wiring._replace(value_sink=output) if top_k else wiring._replace(wide_sink=output)


plan = SoftmaxJob
NUMBERS = dict.fromkeys(ROW_NUMBERS)
