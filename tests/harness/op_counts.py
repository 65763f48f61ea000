"""Which of Arcweld's ops a model runs."""

from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import arcweld
from harness.models import VOCAB


def spy_on(op):
    return mock.patch.object(arcweld, op, wraps=getattr(arcweld, op))


_PARTS = {
    "linear_cross_entropy": ["loss"],
    "rms_norm": ["norm"],
    "gated_rms_norm": ["norm"],
    "chunked_delta_rule": ["delta_rule"],
    "gdn_chunked": ["delta_rule"],
    "gdn_chunked_merged": ["delta_rule"],
    "layer_norm": ["norm"],
    "add_rms_norm": ["norm", "residual"],
    "gated_activation": ["activation"],
    "gated_activation_swiglu": ["activation"],
    "gated_linear": ["activation"],
    "rotary": ["rotary"],
    "moe_mlp": ["experts"],
    "moe_combine": ["experts"],
}
_DENSE_PARTS = {"weight0": "linear", "weight1": "linear", "weight2": "linear", "q_eps": "norm", "k_eps": "norm"}


def _parts(op, args):
    """Those of a report that this call runs. Queries and keys are a rotation each."""
    yield from _PARTS.get(op, ())
    if op in ("linear", "gated_linear", "gated_down", "attention_inputs"):
        yield from (part for name, part in _DENSE_PARTS.items() if args.get(name) is not None)
    if op == "linear" and args["residual"] is not None:
        yield "residual"
    if op == "attention_inputs" and args["cos"].numel():
        yield from ("rotary", "rotary")


class OpCounter(TorchDispatchMode):
    """Counts the calls of Arcweld's ops by name and the parts that they run, and notes the shape of every result."""

    def __init__(self):
        super().__init__()
        self.calls, self.parts, self.shapes = Counter(), Counter(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "arcweld":
            self.calls[name := op.overloadpacket.__name__] += 1
            self.parts.update(_parts(name, dict(zip((each.name for each in op._schema.arguments), args, strict=False))))
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.shapes.add(tuple(result.shape))
        return result


def assert_report_is_true(report, counter):
    """`counter` has watched a training step."""
    for part in report.replaced:
        assert counter.parts[part] >= len(report.replaced[part]), part
    assert "loss" not in report.replaced or not {(3, 12, VOCAB), (36, VOCAB)} & counter.shapes
