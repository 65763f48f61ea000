"""`linear_distill_loss` on each back end, whether it recomputes its logits, keeps them or works in chunks."""

import math
from dataclasses import replace
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch

import arcweld
from arcweld._head import ops
from harness.calls import assert_accurate, assert_same_bits, outputs_by_name, relative_error
from harness.confident import LEADS, ROWS, assert_small_values_are_accurate
from harness.ops.distill import DIVERGENCES, KINDS, linear_distill_call, self_taught, unmasked
from harness.ops.head import frozen, in_chunks
from harness.tokens import assert_right

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SCALING = {"temperature": 0.7, "logit_scale": 1.5, "softcap": 6.0}
TEACHER_SCALING = {"teacher_temperature": 2.0, "teacher_logit_scale": 0.5, "teacher_softcap": 9.0}
each_kind = pytest.mark.parametrize("kind", KINDS)
each_divergence = pytest.mark.parametrize("kind", DIVERGENCES)


@pytest.fixture
def make(device, recompute):
    """Chunks serve a loss for each token only if the weight is frozen."""

    def make_call(dtype=BF16, reduction="none", **arguments):
        call = linear_distill_call(device, dtype, reduction=reduction, **arguments).with_options(recompute=recompute)
        return frozen(call) if recompute is None and reduction == "none" else call

    return make_call


@each_kind
def test_is_accurate(make, dtype, kind):
    assert_right(make(dtype, kind=kind).with_options(entropy=True))
    assert_right(unmasked(make(dtype, kind=kind, reduction="mean", bias=False, seed=1)))


@each_kind
def test_each_side_has_its_own_scale_cap_and_temperature(make, kind):
    for dtype in (BF16, FP32):
        assert_right(make(dtype, kind=kind).with_options(beta=0.3, **SCALING, **TEACHER_SCALING))
    assert_right(make(kind=kind, reduction="mean").with_options(beta=0.8, **TEACHER_SCALING))


@each_kind
def test_the_entropy_is_differentiable(make, kind):
    assert_right(make(FP32, kind=kind, through=("entropy",)))
    assert_right(make(kind=kind, reduction="mean", through=("loss", "entropy")).with_options(softcap=6.0))


@pytest.mark.parametrize("teacher_dtype", [BF16, FP16, FP32], ids=str)
def test_the_teacher_has_its_own_dtype(make, dtype, teacher_dtype):
    assert_right(make(dtype, kind="jsd", teacher_dtype=teacher_dtype, teacher_width=21, reduction="mean"))


@each_kind
@pytest.mark.parametrize("deviation", [0.05, 40.0])
def test_flat_and_peaked_logits(make, kind, deviation):
    for dtype, bias in product((BF16, FP16), (True, False)):
        assert_accurate(make(dtype, kind=kind, deviation=deviation, bias=bias))


@each_kind
def test_float16_gradients_keep_their_digits_where_a_cap_saturates(make, kind):
    assert_accurate(
        make(FP16, kind=kind, deviation=8.0).with_options(logit_scale=1.5, softcap=5.0, teacher_softcap=5.0)
    )


@pytest.mark.parametrize("beta", [1e-6, 1 - 1e-6])
def test_a_beta_near_either_end(make, beta):
    call = make(FP32, kind="jsd").with_options(beta=beta)
    results, truth = call.run(), call.truth()
    assert all(relative_error(results[name], truth[name]) < 1e-4 for name in results)


@each_divergence
def test_an_equal_teacher_gives_exactly_0(make, dtype, kind):
    call = self_taught(make(dtype, kind=kind, vocab=2500)).with_options(beta=0.3)
    call.tensors["bias"][100:400] = call.tensors["teacher_bias"][100:400] = -math.inf
    scaled = call.with_options(**SCALING, **{f"teacher_{name}": value for name, value in SCALING.items()})
    unbiased = self_taught(make(dtype, kind=kind, bias=False))
    assert not any(result.any() for each in (call, scaled, unbiased) for result in each.run().values())


@each_divergence
@pytest.mark.parametrize("deviation", [0.1, 3.0, 12.0])
@pytest.mark.parametrize("distance", [1e-2, 1e-3])
def test_a_near_teacher_is_right_to_a_percent(make, kind, deviation, distance):
    call = unmasked(self_taught(make(kind=kind, deviation=deviation, vocab=2500, bias=False)))
    # Evenly spread, and in no order. Two likely tokens with one offset would leave nothing to measure.
    offsets = (torch.arange(2500) * 0.618034 % 1 * 2 - 1) * distance
    call.tensors["hidden"][..., 0] = call.tensors["teacher_hidden"][..., 0] = 1
    call.tensors["weight"][:, 0], call.tensors["teacher_weight"][:, 0] = 0, offsets
    results, truth = call.run(), call.truth()
    # A float32 logit's last bit is 4e-6 at 40.
    is_resolved = truth["loss"] > distance**2 * (1e-3 if deviation > 3 else 0)
    assert (results["loss"] >= 0).all()
    assert is_resolved.float().mean() > 0.5
    tolerance = 0.01 if distance * 3 >= deviation * 1e-3 else 0.05
    torch.testing.assert_close(
        results["loss"][is_resolved].double(), truth["loss"][is_resolved], rtol=tolerance, atol=0
    )
    assert relative_error(results["hidden"], truth["hidden"]) < 0.01


@each_divergence
def test_a_teacher_that_differs_by_rounding_alone_is_never_negative(make, kind):
    call = self_taught(make(FP32, kind=kind, vocab=2500))
    loss = call.with_tensors(teacher_bias=call.tensors["bias"] + 7.3).run()["loss"]
    assert 0 <= loss.min() < loss.max() < 1e-10


@each_kind
@pytest.mark.parametrize("teacher_lead", [2.0, None], ids=["a confident teacher", "a doubting teacher"])
def test_a_nearly_certain_student(make, kind, teacher_lead):
    for dtype in (FP32, BF16):
        for lead in LEADS:
            call = unmasked(make(dtype, kind=kind, rows=(ROWS,), deviation=1.4, bias=False)).with_options(entropy=True)
            sides = {"": lead} if teacher_lead is None else {"": lead, "teacher_": lead + teacher_lead}
            for prefix, own_lead in sides.items():
                # Feature n is token n's alone, and raises one logit.
                hidden, weight = call.tensors[f"{prefix}hidden"], call.tensors[f"{prefix}weight"]
                hidden[:, :ROWS], weight[:, :ROWS] = own_lead * torch.eye(ROWS), 0
                weight[: 20 * ROWS : 20, :ROWS] = torch.eye(ROWS)
            assert_small_values_are_accurate(call, call.run())


@each_kind
@pytest.mark.parametrize("sides", [("bias",), ("teacher_bias",), ("bias", "teacher_bias")], ids="+".join)
@pytest.mark.parametrize("banned", [slice(3, None, 7), slice(0, 400), slice(None)], ids=["some", "tiles", "all"])
def test_banned_tokens(make, kind, sides, banned):
    call = make(kind=kind).with_options(entropy=True)
    for name in sides:
        call.tensors[name][banned] = -math.inf
    assert_accurate(call)


def test_reverse_kl_from_a_teacher_that_all_but_bans_tokens(make):
    call = make(kind="reverse_kl")
    call.tensors["teacher_bias"][3::7] = -1e9
    results, truth = call.run(), call.truth()
    assert all(relative_error(results[name], truth[name]) < 2**-7 for name in results)


@each_kind
@pytest.mark.parametrize("name", ["hidden", "teacher_hidden"])
def test_a_nan_spoils_its_own_token_unless_its_upstream_gradient_is_0(make, kind, name):
    call = make(kind=kind)
    call.tensors[name][1, 5] = math.nan
    results = call.run()
    assert results["loss"].isnan().nonzero().tolist() == [[1, 5]]
    assert results["hidden"].isnan().any(-1).nonzero().tolist() == [[1, 5]]

    call.upstream["loss"][1, 5] = 0
    results = call.run()
    assert not any(results[each].isnan().any() for each in call.differentiable)


@each_kind
def test_a_token_has_the_same_bits_in_any_batch_and_mode(gpu, dtype, kind):
    call = unmasked(
        linear_distill_call(gpu, dtype, kind=kind, reduction="none", rows=(700,), vocab=53_700, bias=dtype != BF16)
    )
    whole = outputs_by_name(call.with_options(entropy=True).forward())
    for rows in (slice(0, 1), slice(77, 206), slice(0, 700)):
        part = call.with_tensors(**{name: call.tensors[name][rows] for name in ("hidden", "teacher_hidden")})
        for mode in (part.with_options(recompute=True, entropy=True), part, in_chunks(frozen(part), budget=2**26)):
            results = outputs_by_name(mode.function(**mode.leaves(), **mode.options))
            assert_same_bits(
                {name: each.detach() for name, each in results.items()}, {n: whole[n][rows] for n in results}
            )


@each_kind
def test_only_a_trained_weight_under_a_loss_for_each_token_may_recompute(device, dtype, kind):
    def recomputes(call):
        with mock.patch.object(ops, "call_native", wraps=ops.call_native) as native:
            call.with_options(entropy=True).run()
        return any(args["kept_logits"] is None for (_, args), _ in native.call_args_list)

    reduced, each = (linear_distill_call(device, dtype, kind=kind, reduction=name) for name in ("mean", "none"))
    assert not any(map(recomputes, [reduced, in_chunks(reduced), each, in_chunks(frozen(each))]))
    assert recomputes(in_chunks(each))


def test_a_mean_over_many_tokens_does_not_underflow_in_float16(make):
    for kind in DIVERGENCES:
        call = make(FP16, kind=kind, reduction="mean")
        small = replace(call, upstream={"loss": call.upstream["loss"] * 2.0**20}).with_options(divisor=2.0**27)
        assert_accurate(call.with_options(divisor=2.0**7), small.run() | {"loss": small.run()["loss"] * 2.0**20})


def test_the_teacher_gets_no_gradient_and_backward_reads_its_very_parameters():
    call = linear_distill_call("cpu").with_options(recompute=True)
    leaves = {name: t.detach().requires_grad_(t.is_floating_point()) for name, t in call.tensors.items()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        loss = call.function(**leaves, **call.options).loss
    loss.backward()
    assert {name for name, leaf in leaves.items() if leaf.grad is not None} == set(call.differentiable)
    assert any(tensor is leaves["teacher_weight"] for tensor in saved)

    only_teacher = call.tensors | {"teacher_weight": leaves["teacher_weight"]}
    assert not call.function(**only_teacher).loss.requires_grad


@pytest.mark.parametrize("sizes", [{"width": 0}, {"teacher_width": 0}], ids=str)
def test_a_side_of_no_width_is_its_bias(make, sizes):
    assert_accurate(make(FP32, kind="jsd", **sizes))


def _zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"teacher_weight": _zeros(520, 136)}, ValueError, r"teacher_weight .* V = 517 as in weight.* \[520, 136\]"),
        ({"teacher_weight": _zeros(517, 72)}, ValueError, r"teacher_weight .* Ht = 136 as in teacher_hidden"),
        ({"teacher_weight": _zeros(517, 136, dtype=FP16)}, TypeError, "teacher_weight .*teacher_hidden"),
        ({"teacher_weight": None}, TypeError, "teacher_weight must be a tensor"),
        ({"teacher_hidden": _zeros(150, 136)}, ValueError, r"teacher_hidden .*\[3, 50\]"),
        ({"teacher_bias": _zeros(516)}, ValueError, "teacher_bias .* V = 517"),
        ({"mask": _zeros(50, 3)}, ValueError, r"mask .*\[3, 50\]"),
        ({"kind": "kl"}, ValueError, "kind .*jsd"),
        ({"kind": "jsd", "beta": 1.0}, ValueError, r"beta must be in \(0, 1\)"),
        ({"temperature": 2.0}, ValueError, "teacher_temperature must be given"),
        ({"temperature": torch.ones(())}, TypeError, "temperature must be a number"),
        ({"teacher_temperature": 0.0}, ValueError, "teacher_temperature must be positive"),
        ({"teacher_logit_scale": -1.0}, ValueError, "teacher_logit_scale must be positive"),
        ({"teacher_softcap": math.inf}, ValueError, "teacher_softcap must be positive"),
        ({"entropy": 1}, TypeError, "entropy must be a bool"),
        ({"recompute": "no"}, TypeError, "recompute must be a bool or None"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_argument_is_named(arguments, error, message):
    call = linear_distill_call("cpu")
    for function in (arcweld.linear_distill_loss, in_chunks(call).function):
        with pytest.raises(error, match=f"^linear_distill_loss: {message}"):
            partial(function, **call.leaves())(**arguments)
