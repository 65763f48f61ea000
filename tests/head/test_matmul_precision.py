"""On a GPU, the head's fp32 products follow PyTorch's setting for its own."""

import math
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import arcweld
from harness.calls import assert_accurate, assert_same_bits
from harness.layouts import LAYOUTS
from harness.ops.distill import linear_distill_call, self_taught
from harness.ops.experts import linear_call
from harness.ops.head import assert_within_tf32, head_call, head_loss_call, head_stats_call, in_chunks
from harness.ops.head_stats import lists_call

MATMUL = torch.backends.cuda.matmul
MAKERS = pytest.mark.parametrize("make", [head_call, head_stats_call, head_loss_call, lists_call, linear_distill_call])
WAYS_TO_ALLOW_TF32 = {
    "high": partial(torch.set_float32_matmul_precision, "high"),
    "medium": partial(torch.set_float32_matmul_precision, "medium"),
    "allow_tf32": partial(setattr, MATMUL, "allow_tf32", True),
    "matmul.fp32_precision": partial(setattr, MATMUL, "fp32_precision", "tf32"),
    "backends.fp32_precision": partial(setattr, torch.backends, "fp32_precision", "tf32"),
}
allow_tf32 = WAYS_TO_ALLOW_TF32["matmul.fp32_precision"]


def forbid_tf32():
    """Puts back PyTorch's defaults. Its old setter writes the new settings too."""
    torch.set_float32_matmul_precision("highest")
    for settings in (torch.backends, MATMUL, torch.backends.mkldnn.matmul):
        settings.fp32_precision = "none"


@pytest.fixture(autouse=True)
def default_precision():
    yield
    forbid_tf32()


def with_operands(call, change):
    names = [name for name in call.tensors if name.endswith(("hidden", "weight"))]
    return call.with_tensors(**{name: change(call.tensors[name]) for name in names})


def rounds_to_tf32(call):
    """Whether operands that TF32 holds give the same bits when they are moved by under half of its last place."""
    call = with_operands(call, lambda operand: operand.half().float())
    below, above = (with_operands(call, partial(torch.mul, other=1 + step)).run() for step in (-(2**-13), 2**-13))
    return all(torch.equal(below[name], above[name]) for name in below)


@MAKERS
@pytest.mark.parametrize("way", WAYS_TO_ALLOW_TF32)
def test_a_gpu_rounds_its_operands_when_pytorch_would(device, make, way):
    call = make(device, torch.float32)
    assert not rounds_to_tf32(call)
    WAYS_TO_ALLOW_TF32[way]()
    assert rounds_to_tf32(call) == (device.type == "cuda")


@pytest.mark.unsanitized
@MAKERS
@pytest.mark.parametrize(("tokens", "width", "vocab"), [(300, 200, 1000), (256, 8192, 4096), (256, 256, 262_144)])
def test_tf32_is_as_accurate_as_pytorchs(gpu, make, tokens, width, vocab, recompute):
    allow_tf32()
    call = make(gpu, torch.float32, rows=(tokens,), width=width, vocab=vocab).with_options(recompute=recompute)
    assert_accurate(call.with_options(argmax=False) if "argmax" in call.options else call)


@MAKERS
@pytest.mark.parametrize("settings", [(allow_tf32, forbid_tf32), (forbid_tf32, allow_tf32)], ids=["tf32", "exact"])
def test_backward_uses_what_forward_used(gpu, make, settings, recompute):
    for_forward, for_backward = settings
    call = make(gpu, torch.float32).with_options(recompute=recompute)
    for_forward()
    expected, leaves = call.run(), call.leaves()
    output = call.function(**leaves, **call.options)
    for_backward()
    assert_same_bits(call.differentiate(output, leaves), expected)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "stride 0" not in name])
def test_tf32_takes_any_layout_and_size(gpu, layout):
    allow_tf32()
    for tokens, width, vocab in [(5, 3, 9), (37, 31, 129), (150, 33, 127), (149, 128, 256), (300, 4100, 70)]:
        call = head_call(gpu, torch.float32, rows=(tokens,), width=width, vocab=vocab, deviation=1.0)
        results = with_operands(call, LAYOUTS[layout]).run()
        assert_within_tf32(call, results)
        assert_same_bits(results, call.run())


def test_chunks_follow_the_setting(gpu):
    call = in_chunks(head_loss_call(gpu, torch.float32))
    allow_tf32()
    assert rounds_to_tf32(call)
    assert_within_tf32(call, call.run())


@pytest.mark.gpu
@pytest.mark.parametrize("setting", [forbid_tf32, allow_tf32], ids=["exact", "tf32"])
def test_the_back_ends_agree_to_the_bit(setting):
    """Backward may run on the other one, and must recompute forward's logits."""
    setting()
    call = head_call("cuda", torch.float32, rows=(260,), width=4200, deviation=20.0)
    expected = call.run()
    with arcweld.force_portable():
        assert_same_bits(call.run(), expected)


def test_tf32_finds_the_likeliest_of_its_own_logits(gpu):
    """The thresholds come from a sample of the vocabulary, whose logits must be rounded as the others are."""
    allow_tf32()
    hidden, weight, target = head_call(gpu, torch.float32, rows=(40,), vocab=40_000, bias=False).tensors.values()
    weight = weight[:1] + 1e-4 * weight
    ids = torch.arange(len(weight), device=gpu).expand(40, -1)
    stats = arcweld.linear_token_stats(hidden, weight, target.clamp(min=0), ids=ids, top_k=8)
    torch.testing.assert_close(stats.top_logp, stats.ids_logp.topk(8).values, rtol=0, atol=2e-6)


def test_a_student_equal_to_its_teacher_gives_zero_in_tf32(gpu):
    allow_tf32()
    assert self_taught(linear_distill_call(gpu, torch.float32)).forward().loss == 0


def test_tf32_gives_a_token_the_same_bits_in_any_batch(gpu):
    allow_tf32()
    call = head_call(gpu, torch.float32, rows=(300,), width=200)
    whole = call.forward()
    for rows in (slice(0, 1), slice(77, 141), slice(130, 300)):
        part = call.with_tensors(hidden=call.tensors["hidden"][rows], target=call.tensors["target"][rows])
        assert torch.equal(part.forward(), whole[rows])


def test_tf32_keeps_special_values(gpu):
    allow_tf32()
    largest = torch.finfo(torch.float32).max
    hidden = torch.tensor([[largest], [-math.inf], [math.nan], [2**-130]], device=gpu)
    hidden.view(torch.int32)[2] = 0x7FFFFFFF  # As an integer, this NaN would round to -0.
    weight, target = torch.tensor([[2.0**-126]], device=gpu), torch.zeros(4, dtype=torch.long, device=gpu)
    logits = arcweld.linear_token_stats(hidden, weight, target).lse
    assert logits[0].item() == pytest.approx(4, rel=1e-3)
    assert not logits[1].isfinite()
    assert logits[2].isnan()
    assert arcweld.linear_token_stats(hidden[3:], 1 / weight, target[3:]).lse.item() == pytest.approx(1 / 16)


def test_other_products_ignore_the_setting(device):
    for call in (head_loss_call(device, torch.bfloat16), linear_call(device, torch.float32)):
        forbid_tf32()
        expected = call.run()
        allow_tf32()
        assert_same_bits(call.run(), expected)


@pytest.mark.unsanitized
def test_a_compiled_call_follows_the_setting(device):
    torch.compiler.reset()
    call, backend = head_loss_call(device, torch.float32), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call.function, backend=backend, fullgraph=True)
    for way in (forbid_tf32, *WAYS_TO_ALLOW_TF32.values(), forbid_tf32):
        forbid_tf32()
        way()
        assert_same_bits(call.run(compiled), call.run())
    assert backend.frame_count == 2
