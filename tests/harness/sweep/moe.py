from functools import partial

import torch

import arcweld
from harness.calls import Call
from harness.ops.experts import biased_mlp_call, linear_call
from harness.ops.routing import combine_call, dispatch_call, random_ids
from harness.sweep.case import Case
from harness.sweep.layer import gate_kind

_SLOTS = (1, 2, 4, 8, 16)


def _skipped(dice):
    return dice.choices((0, 0.2, 0.9, 1), (8, 8, 3, 1))[0]


def _plan_tensors(library, expert_ids, **options):
    plan = library.moe_plan(expert_ids, **options)
    return {
        "rows": plan.rows,
        "begins": plan.begins,
        "ends": plan.ends,
        "num_rows": expert_ids.new_tensor(plan.num_rows),
    }


def _plan(dice):
    sizes = dice.sizes(
        lambda rows, k, experts: rows * k,
        50_000,
        rows=(1, 32, 128, 512, 1024, 32768),
        k=_SLOTS,
        experts=(2, 32, 128, 256, 512, 1024, 8191),
    )
    ids = random_ids(
        (*dice.leading(sizes["rows"]), sizes["k"]), sizes["experts"], dice.generator, skipped=_skipped(dice)
    )
    options = {"num_experts": sizes["experts"], **dice.options(pad_to=(2, 7, 16, 128))}
    functions = (partial(_plan_tensors, library) for library in (arcweld, arcweld.reference))
    return Case(Call(*functions, {"expert_ids": ids}, options=options))


def _routing(maker, dice):
    sizes = dice.sizes(
        lambda rows, k, width, experts: rows * k * width,
        150_000,
        aligned=("width",),
        rows=(1, 32, 256, 2048),
        k=_SLOTS,
        width=(8, 256, 512, 1024, 4096, 16384),
        experts=(2, 8, 128, 1024),
    )
    sizes["rows"] = dice.leading(sizes["rows"])
    return Case(dice.retype(dice.make(maker, skipped=_skipped(dice), **sizes), "weights"))


def _from_counts(x, weight, counts, bias=None):
    return arcweld.grouped_linear(x, weight, arcweld.MoePlan.from_counts(counts, len(x)), bias)


def _reference_from_counts(x, weight, counts, bias=None):
    plan = arcweld.MoePlan(rows=None, begins=counts.cumsum(0) - counts, ends=counts.cumsum(0), num_rows=len(x))
    return arcweld.reference.grouped_linear(x, weight, plan, bias)


def with_counts(call):
    """The same call of `grouped_linear`, with a plan that is made from counts."""
    tensors = dict(call.tensors)
    tensors["counts"] = (tensors.pop("expert_ids") == torch.arange(len(tensors["weight"]))).sum(0)
    return Call(_from_counts, _reference_from_counts, tensors, call.differentiable, call.upstream)


def _linear(dice):
    sizes = dice.sizes(
        lambda rows, depth, width, experts: (
            depth * width * (rows / 64 + experts) + rows * (depth + width) + 3000 * experts
        ),
        1_000_000,
        aligned=("depth", "width"),
        rows=(16, 32, 64, 128, 256, 512, 1024, 4096),
        depth=(16, 64, 128, 256, 320, 1024),
        width=(16, 64, 128, 256, 512, 1024),
        experts=(1, 2, 4, 8, 32, 256),
    )
    sizes["rows"] = dice.leading(sizes["rows"], 1)
    call = dice.retype(dice.make(linear_call, skipped=_skipped(dice), **sizes), "bias")
    call = dice.drop(with_counts(call) if dice.one_in(2) else call, "bias")
    return Case(call, never_broadcast=("counts",), matrix_stacks=("weight",))


def _mlp(dice):
    sizes = dice.sizes(
        lambda rows, k, width, inner, experts: (
            3 * width * inner * (rows * k / 64 + experts) + rows * k * (width + 3 * inner) + 6000 * experts
        ),
        1_200_000,
        aligned=("width", "inner"),
        rows=(1, 16, 64, 128, 256, 1024),
        k=_SLOTS[:-1],
        width=(16, 64, 128, 256, 320, 1024),
        inner=(16, 32, 64, 128, 256, 1024),
        experts=(1, 2, 4, 8, 32, 128),
    )
    sizes["rows"] = dice.leading(sizes["rows"])
    call = dice.make(biased_mlp_call, kind=gate_kind(dice), interleaved=dice.one_in(2), skipped=_skipped(dice), **sizes)
    biases = "gate_up_bias", "down_bias"
    call = dice.retype(dice.drop(call, *biases), "weights", *biases)
    return Case(call, matrix_stacks=("gate_up", "down"))


DRAWS = {
    "moe_plan": _plan,
    "moe_dispatch": partial(_routing, dispatch_call),
    "moe_combine": partial(_routing, combine_call),
    "grouped_linear": _linear,
    "moe_mlp": _mlp,
}
