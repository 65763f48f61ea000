"""The gated delta rule in training, with its gates and the L2 norm."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import arcweld
from arcweld.bench import Case, Suite, Variant, Work
from arcweld.bench._peers import gpu_peer, unchecked_fla
from arcweld.bench._suite import autograd_backward
from arcweld.bench._suites.linear_attention.packed import our_variants, packed

_CHUNK, _SEGMENT = 64, 512
_BY_TOKEN = "q", "k", "v", "a", "b"
_QWEN = "transformers.models.qwen3_5.modeling_qwen3_5"


def make_case(*shape: int, dtype: torch.dtype, device: torch.device) -> Case:
    """The heads' `exp(A_log)` run from 1e-4, which forgets next to nothing, to 16."""
    batch, tokens, heads, value_heads, key_size, value_size = shape
    normal = functools.partial(torch.randn, dtype=dtype, device=device)
    inputs = {
        **{name: normal(batch, tokens, heads, key_size) for name in ("q", "k")},
        "v": normal(batch, tokens, value_heads, value_size),
        **{name: normal(batch, tokens, value_heads) for name in ("a", "b")},
        "A_log": torch.linspace(math.log(1e-4), math.log(16), value_heads, device=device),
        "dt_bias": normal(value_heads, dtype=torch.float32),
    }
    size, out = sum(tensor.nbytes for tensor in inputs.values()), inputs["v"].nbytes
    # The recurrence's own: a read by the key, an update, and a read by the query.
    flops = 6 * batch * tokens * value_heads * key_size * value_size
    return Case(
        inputs={name: tensor.requires_grad_() for name, tensor in inputs.items()},
        upstream=normal(inputs["v"].shape),
        forward=Work(read=size, written=out, flops=flops),
        forward_backward=Work(read=2 * size + out, written=out + size, flops=3 * flops),
    )


def gates(a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor) -> dict[str, Tensor]:
    return {"g": -A_log.exp() * functional.softplus(a + dt_bias), "beta": b.sigmoid()}


def plain_chunks(q: Tensor, k: Tensor, v: Tensor, **raw_gates: Tensor) -> Tensor:
    """The recurrence of `arcweld.reference` in chunks, since autograd can't keep a state for each of so many tokens.

    Products are in the inputs' dtype. Backward recomputes a few chunks at a time.
    """
    q, k = ((x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q * q.shape[-1] ** -0.5, k))
    g, beta = (gate[..., None] for gate in gates(**raw_gates).values())
    state, outs = g.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    for segment in zip(*(x.transpose(1, 2).split(_SEGMENT, 2) for x in (q, k, v, g, beta)), strict=True):
        out, state = checkpoint(_run_segment, state, *segment, use_reentrant=False, preserve_rng_state=False)
        outs.append(out)
    return torch.cat(outs, 2).transpose(1, 2)


def _run_segment(state: Tensor, *tokens: Tensor) -> tuple[Tensor, Tensor]:
    outs = []
    for q, k, v, g, beta in zip(*(x.split(_CHUNK, 2) for x in tokens), strict=True):
        between = g.expand(*g.shape[:-1], g.shape[-2]).tril(-1).cumsum(-2).exp().tril()
        from_start, S = g.cumsum(-2).exp(), state.to(v.dtype)
        errors = beta * (v - from_start * (k @ S))
        u = torch.linalg.solve_triangular(beta * (k @ k.mT) * between, errors, upper=False, unitriangular=True)
        u = u.to(v.dtype)
        outs.append((from_start * (q @ S)).to(v.dtype) + ((q @ k.mT) * between).to(v.dtype) @ u)
        state = from_start[..., -1:, :] * state + (k.mT * between[..., -1:, :]).to(v.dtype) @ u
    return torch.cat(outs, 2), state


@functools.cache
def _transformers_rule() -> Callable[..., Any]:
    """Its PyTorch code, even where it would pick a kernel."""
    from arcweld.integrations._transformers.host_function import HostFunction

    layer = importlib.import_module(_QWEN).Qwen3_5GatedDeltaNet
    return HostFunction.called_by(layer.forward, "torch_chunk_gated_delta_rule").plain


def transformers(q: Tensor, k: Tensor, v: Tensor, **raw_gates: Tensor) -> Any:
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    return _transformers_rule()(q, k, v, **gates(**raw_gates), use_qk_l2norm_in_kernel=True)[0]


def fla(a: Tensor, b: Tensor, **inputs: Any) -> Any:
    """With the gates in its kernel, it never hands the call to FlashQLA."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    in_kernel = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
    return chunk_gated_delta_rule(**inputs, g=a, beta=b, **in_kernel)[0]


@functools.cache
def _compiled_gates() -> Callable[..., dict[str, Tensor]]:
    return torch.compile(gates, dynamic=False)


def flashqla(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None = None, **raw_gates: Tensor) -> Any:
    """It takes finished gates. They are compiled, as its own L2 norm is."""
    from flash_qla import chunk_gated_delta_rule

    options = {"use_qk_l2norm_in_kernel": True, "cu_seqlens": cu_seqlens}
    return chunk_gated_delta_rule(q, k, v, **_compiled_gates()(**raw_gates), **options)[0]


_fla_peer = functools.partial(
    gpu_peer, backward=unchecked_fla()(autograd_backward), requires="fla.ops.gated_delta_rule:chunk_gated_delta_rule"
)
_FLASHQLA: dict[str, Any] = {"peer": True, "devices": ["cuda"], "requires": "flash_qla:chunk_gated_delta_rule"}


gdn_chunked = Suite(
    "gdn_chunked",
    dims=["B", "T", "heads", "value_heads", "K", "V"],
    shapes=[(*rows, 16, 32, 128, 128) for rows in ((2, 4096), (16, 1024), (1, 32768))],
    cpu_shapes=[(1, 1024, 4, 8, 128, 128)],
    case=make_case,
    reference=plain_chunks,
    variants=[
        *our_variants(arcweld.gdn_chunked, *_BY_TOKEN),
        Variant("transformers", transformers, peer=True, requires=_QWEN),
        _fla_peer("fla", fla),
        _fla_peer("fla-tuned", functools.partial(fla, disable_recompute=True)),
        Variant("flashqla", flashqla, **_FLASHQLA),
        # It splits sequences among multiprocessors only in a batch of one row.
        packed("flashqla-packed", flashqla, *_BY_TOKEN, **_FLASHQLA),
    ],
)
