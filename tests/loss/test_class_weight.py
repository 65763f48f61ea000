"""What `class_weight` does to `cross_entropy`."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import arcweld
from harness.calls import assert_accurate, assert_same_bits, relative_error
from harness.ops.loss import cross_entropy_call, weighted_call, with_class_weight


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.2, 1.0])
def test_agrees_with_pytorch(device, reduction, label_smoothing):
    def pytorch(logits, target, class_weight, **options):
        return functional.cross_entropy(logits, target, class_weight, **options)

    call = with_class_weight(cross_entropy_call(device, torch.float32, rows=(40,), vocab=2500, reduction=reduction))
    call.tensors["class_weight"][::5] = 0
    assert_accurate(replace(call.with_options(label_smoothing=label_smoothing), reference=pytorch))


@pytest.mark.parametrize("shape", [(7,), (5, 7), (5, 7, 7), (5, 7, 2, 3)])
def test_the_module_stands_in_for_pytorchs(device, shape):
    torch.manual_seed(0)
    options = {"weight": torch.rand(7), "label_smoothing": 0.1, "ignore_index": 9, "reduction": "none"}
    ours, theirs = (nn.CrossEntropyLoss(**options).to(device) for nn in (arcweld.nn, torch.nn))
    logits = torch.randn(shape, device=device)
    target = torch.randint(7, shape[:-1] if len(shape) < 3 else (shape[0], *shape[2:]), device=device)
    target.view(-1)[1::3] = 9
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(ours(logits, target), theirs(logits, target))


def test_with_every_other_option(device, dtype):
    call = weighted_call(device, dtype, rows=(9,), vocab=40_003, seed=1).with_options(softcap=8.0, logit_scale=1.5)
    assert_accurate(call)
    assert_accurate(call.with_options(divisor=7.0))
    assert_accurate(call.with_tensors(target=call.tensors["target"].int()))


@pytest.mark.parametrize("weight", [1e-6, 1.0, 1e6])
def test_equal_weights_leave_a_mean_as_it_is(device, weight):
    call = weighted_call(device, torch.float32)
    call.tensors["class_weight"].fill_(weight)
    results = call.run()
    del call.tensors["class_weight"]
    assert all(relative_error(results[name], truth) < 1e-5 for name, truth in call.truth().items())


def test_a_target_of_weight_zero_is_as_good_as_ignored_even_if_banned(device):
    call = weighted_call(device, torch.float32, rows=(9,)).with_options(label_smoothing=0.0)
    target = call.tensors["target"]
    call.tensors["class_weight"][target[0]] = 0
    call.tensors["logits"][0, target[0]] = -math.inf
    results, ignored = call.run(), call.with_tensors(target=target.masked_fill(target == target[0], -100)).run()
    assert all(torch.equal(results[name], ignored[name]) for name in results)


def test_the_mean_over_no_weight_is_zero(device):
    call = weighted_call(device)
    call.tensors["class_weight"][call.tensors["target"].clamp(min=0)] = 0
    assert not any(result.any() for result in call.run().values())


def test_weights_have_any_float_dtype_and_get_no_gradient(device, dtype):
    call = weighted_call(device)
    narrow = call.tensors["class_weight"].to(dtype).requires_grad_()
    assert_same_bits(call.with_tensors(class_weight=narrow).run(), call.with_tensors(class_weight=narrow.float()).run())
    assert not call.with_tensors(class_weight=narrow).forward().requires_grad


def test_a_bad_target_reads_no_weight(gpu):
    call = weighted_call(gpu, rows=(9,))
    call.tensors["target"][:3] = torch.tensor([-7, 517, 2**40], device=gpu)
    results = call.run()
    assert results["output"].isnan()
    assert results["logits"].isfinite().all()
    assert not results["logits"][:3].any()
