"""The launch of row_steps.h."""

from dataclasses import dataclass

import numpy as np

from xentcli.backends.device.adapter import Launch
from xentcli.backends.device.channel import Channels
from xentcli.backends.device.program import Address, Int, Long, Program
from xentcli.backends.row_steps import ACTIVATIONS, Norm, RowStep
from xentcli.dtypes import FLOAT32, FLOAT64, Array

THREADS = 256
FUNCTIONS = (*ACTIVATIONS, "rms_norm", "layer_norm")


@dataclass(slots=True)
class StepCall:
    target: Address
    source: Address
    constants: Address  # of a norm: its weights, then its biases, then its epsilon
    width: Long
    size: Int  # of a target element
    source_size: Int
    source_kind: Int
    function: Int


_CODES = tuple((name.upper(), code) for code, name in enumerate(FUNCTIONS))
ROW_STEPS = Program("row_steps", ("numbers.h", "row_steps.h"), StepCall, _CODES)


def apply_on_device(channels: Channels, step: RowStep, values: Array, out: Array) -> None:
    widest, constants = FLOAT64 if channels.device.has_float64 else FLOAT32, None
    if isinstance(step, Norm):
        constants = np.concatenate([step.weight, step.bias, [step.epsilon]]).astype(widest)
        step = "layer_norm" if step.centred else "rms_norm"
    threads = min(THREADS, channels.device.max_threads)
    with channels.lend() as work:
        call = StepCall(
            target=work.adopt(out),
            source=work.send(work.buffers, "states", values),
            constants=work.send(work.buffers, "norm", constants),
            width=out.shape[1],
            size=out.itemsize,
            source_size=values.itemsize,
            source_kind=ord(values.dtype.kind),
            function=FUNCTIONS.index(step),
        )
        work.run(ROW_STEPS, Launch(len(out), threads, threads * widest.itemsize), call)
