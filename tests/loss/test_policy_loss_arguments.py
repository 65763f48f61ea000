"""What `policy_loss` refuses, and how it sits in PyTorch."""

import math
import re

import pytest
import torch

import arcweld
from harness.calls import assert_same_bits
from harness.ops.policy import policy_call

BAD_TENSORS = [
    ("logp", lambda t: t.long(), TypeError, "logp must have a float dtype, but is torch.int64"),
    ("logp", lambda t: t.tolist(), TypeError, "logp must be a tensor, but is list"),
    ("old_logp", lambda t: t[:, :1], ValueError, "old_logp must have shape [...] with ... = [5, 5] as in logp, but"),
    ("old_logp", lambda t: t.to("meta"), ValueError, "old_logp must be on"),
    ("ref_logp", lambda t: t[0], ValueError, "ref_logp must have shape [...] with ... = [5, 5] as in logp, but"),
    ("ref_logp", lambda t: None, ValueError, "kl_coef must be 0 without ref_logp, but is 0.1"),
    ("advantages", lambda t: t[:, 0], ValueError, "advantages must have the rank of the tokens' shape [5, 5] and"),
    ("advantages", lambda t: 1.0, TypeError, "advantages must be a tensor, but is float"),
    ("weights", lambda t: t[:2], ValueError, "weights must have the rank of the tokens' shape [5, 5] and broadcast"),
    ("mask", lambda t: t[:, :1], ValueError, "mask must have shape [...] with ... = [5, 5] as in logp, but"),
    ("mask", lambda t: True, TypeError, "mask must be a tensor or None, but is bool"),
]
BAD_OPTIONS = [
    ({"level": "batch"}, ValueError, "level must be 'token' or 'sequence', but is 'batch'"),
    ({"clip": "grpo"}, ValueError, "clip must be 'ppo' or 'cispo', but is 'grpo'"),
    ({"dual_clip": 1}, ValueError, "dual_clip must be above 1, but is 1"),
    ({"dual_clip": 3, "clip": "cispo"}, ValueError, "dual_clip needs clip 'ppo', but clip is 'cispo'"),
    ({"cu_seqlens": [0, 5]}, TypeError, "cu_seqlens must be a tensor or None, but is list"),
    ({"eps_low": -0.1}, ValueError, "eps_low must be at least 0, but is -0.1"),
    ({"eps_high": math.nan}, ValueError, "eps_high must be at least 0, but is nan"),
    ({"eps_high": None}, TypeError, "eps_high must be a number, but is NoneType"),
    ({"kl_coef": math.inf}, ValueError, "kl_coef must be finite, but is inf"),
    ({"reduction": "max"}, ValueError, "reduction must be 'none', 'sum' or 'mean', but is 'max'"),
    ({"reduction": None}, TypeError, "reduction must be a string, but is NoneType"),
    ({"divisor": 0}, ValueError, "divisor must be positive and finite, but is 0"),
    ({"divisor": "4"}, TypeError, "divisor must be a number, a tensor or None, but is str"),
    ({"divisor": torch.ones(2)}, ValueError, "divisor must have one element, but has shape [2]"),
    ({"divisor": 4, "reduction": "sum"}, ValueError, "divisor needs reduction 'mean', but reduction is 'sum'"),
]


def refuses(error, message):
    return pytest.raises(error, match=re.escape(f"policy_loss: {message}"))


@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD_TENSORS)
def test_refuses_a_bad_tensor(device, name, spoil, error, message):
    call = policy_call(device, rows=(5,), length=5)
    with refuses(error, message):
        call.with_tensors(**{name: spoil(call.tensors[name])}).forward()


@pytest.mark.parametrize(("options", "error", "message"), BAD_OPTIONS)
def test_refuses_a_bad_option(device, options, error, message):
    with refuses(error, message):
        policy_call(device).with_options(**options).forward()


@pytest.mark.parametrize(
    ("offsets", "error"), [([0.0, 10.0], TypeError), ([[0, 10]], ValueError), (torch.empty(0).long(), ValueError)]
)
def test_refuses_offsets_of_another_dtype_or_shape(device, offsets, error):
    call = policy_call(device, rows=(), length=10, level="sequence")
    with refuses(error, "cu_seqlens must "):
        call.with_tensors(cu_seqlens=torch.as_tensor(offsets, device=device)).forward()


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 5, 11], "cu_seqlens[2] must be in [5, 10], but is 11"),
        ([0, 5, -(2**40)], "cu_seqlens[2] must be in [5, 10], but is -1099511627776"),
        ([0, 5], "cu_seqlens must cover every unmasked token, but runs from 0 to 5 and misses token 5"),
    ],
)
def test_bad_offsets_raise_on_the_cpu_and_spoil_only_their_tokens_on_a_gpu(device, offsets, message):
    call = policy_call(device, rows=(), length=10, level="sequence", reduction="none")
    good, bad = (call.with_tensors(cu_seqlens=torch.tensor(each, device=device)) for each in ([0, 5, 10], offsets))
    with arcweld.checked(), refuses(IndexError, message):
        bad.run()
    if device.type == "cuda":
        results, expected = bad.run(), good.run()
        assert results["loss"][5:].isnan().all()
        assert not results["logp"][5:].any()
        assert all(torch.equal(results[name][:5], expected[name][:5]) for name in ("loss", "logp"))


def test_a_lone_token_is_no_sequence():
    token = torch.tensor(-1.0)
    assert arcweld.policy_loss(token, token, token).loss == 1
    with refuses(ValueError, "logp must have a dimension for level 'sequence', but has shape []"):
        arcweld.policy_loss(token, token, token, level="sequence")


def test_only_the_loss_is_differentiable_and_only_in_logp(device):
    tensors = policy_call(device, torch.float32).tensors | {"divisor": torch.tensor(7.0, device=device)}
    leaves = {name: tensor.requires_grad_(tensor.is_floating_point()) for name, tensor in tensors.items()}
    result = arcweld.policy_loss(**leaves, kl_coef=0.1)
    result.loss.backward()
    assert [name for name, value in vars(result).items() if value.requires_grad] == ["loss"]
    assert [name for name, leaf in leaves.items() if leaf.grad is not None] == ["logp"]
    with pytest.raises(TypeError):
        iter(result)


@pytest.mark.unsanitized
def test_compiles_with_either_kind_of_divisor(device):
    torch.compiler.reset()
    call = policy_call(device, lean=True)
    compiled = torch.compile(call.function, fullgraph=True, dynamic=True, backend="aot_eager")
    for divisor in (7, 8.5, torch.tensor(9, device=device)):
        divided = call.with_options(divisor=divisor)
        assert_same_bits(divided.run(compiled), divided.run())
