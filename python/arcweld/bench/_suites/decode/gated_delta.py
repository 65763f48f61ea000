"""One decode step of the gated delta rule."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

import arcweld
from arcweld import reference
from arcweld.bench import Case, Suite, Variant, Work
from arcweld.bench._peers import gpu_peer, pytorch_peers

_Layout = Literal["kv", "vk"]


def make_case(*shape: int, state_dtype: torch.dtype, dtype: torch.dtype, device: torch.device) -> Case:
    batch, tokens, heads, value_heads, key_size, value_size = shape
    normal = partial(torch.randn, dtype=dtype, device=device)
    inputs = {
        "q": normal(batch, tokens, heads, key_size),
        "k": normal(batch, tokens, heads, key_size),
        "v": normal(batch, tokens, value_heads, value_size),
        "a": normal(batch, tokens, value_heads),
        "b": normal(batch, tokens, value_heads),
        "A_log": normal(value_heads, dtype=torch.float32),
        "dt_bias": normal(value_heads),
        "state": normal(batch, value_heads, key_size, value_size, dtype=state_dtype),
    }
    read = sum(tensor.nbytes for tensor in inputs.values())
    return Case(inputs=inputs, forward=Work(read=read, written=inputs["state"].nbytes + inputs["v"].nbytes))


def reference_step(state: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
    return reference.gdn_decode(**inputs, state=state, state_layout="kv"), state


def prepare(layout: _Layout, state: Tensor, v: Tensor, **_: Tensor) -> dict[str, Tensor]:
    return {"state": state if layout == "kv" else state.mT.contiguous(), "out": torch.empty_like(v)}


def as_kv(layout: _Layout, results: dict[str, Tensor]) -> dict[str, Tensor]:
    return results if layout == "kv" else results | {"state": results["state"].mT}


def ours(layout: _Layout, *, has_slots: bool) -> Variant:
    def with_slots(state: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
        slots = torch.arange(len(state), dtype=torch.int32, device=state.device)
        return prepare(layout, state, **inputs) | ({"slots": slots} if has_slots else {})

    def forward(state: Tensor, **arguments: Any) -> tuple[Tensor, Tensor]:
        return arcweld.gdn_decode(**arguments, state=state, state_layout=layout), state

    name = f"arcweld-{layout}" if has_slots else f"arcweld-{layout}-no-slots"
    return Variant(name, forward, prepare=with_slots, postprocess=partial(as_kv, layout))


def library_peer(library: str, layout: _Layout, forward: Callable[..., Any], *, requires: str) -> Variant:
    to_layout, from_layout = partial(prepare, layout), partial(as_kv, layout)
    return gpu_peer(f"{library}-{layout}", forward, prepare=to_layout, postprocess=from_layout, requires=requires)


def fla(layout: _Layout) -> Variant:
    """The function behind the public one, which alone updates a state in place. It takes no slots."""

    def forward(a: Tensor, b: Tensor, state: Tensor, **arguments: Tensor) -> Any:
        from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd

        return fused_recurrent_gated_delta_rule_fwd(
            **arguments,
            g=a,
            beta=b,
            scale=arguments["q"].shape[-1] ** -0.5,
            initial_state=state,
            inplace_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            state_v_first=layout == "vk",
        )

    return library_peer("fla", layout, forward, requires="fla.ops.gated_delta_rule.fused_recurrent")


def flashinfer(layout: _Layout) -> Variant:
    def forward(out: Tensor, **arguments: Tensor) -> Any:
        from flashinfer.gdn_decode import gated_delta_rule_decode, gated_delta_rule_decode_pretranspose

        decode = gated_delta_rule_decode if layout == "kv" else gated_delta_rule_decode_pretranspose
        return decode(**arguments, output=out)

    return library_peer("flashinfer", layout, forward, requires="flashinfer.gdn_decode")


def eager(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Without the reference's slots and ragged sequences, so that it needs no synchronisation and compiles whole."""
    q, k = (x.float().repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    decay = (-A_log.exp() * functional.softplus(a.float() + dt_bias)).exp()
    outputs = []
    for t in range(q.shape[1]):
        S = state * decay[:, t, :, None, None]
        error = (v[:, t] - (S * k[:, t, :, :, None]).sum(-2)) * b[:, t, :, None].float().sigmoid()
        S = S + k[:, t, :, :, None] * error[:, :, None]
        outputs.append((S * q[:, t, :, :, None]).sum(-2) * q.shape[-1] ** -0.5)
        state.copy_(S)
    return torch.stack(outputs, dim=1).to(v.dtype), state


def make_suite(name: str, state_dtype: torch.dtype) -> Suite:
    layouts: tuple[_Layout, ...] = ("kv", "vk")
    return Suite(
        name,
        dims=["B", "T", "H", "HV", "K", "V"],
        shapes=[(batch, 1, 16, 32, 128, 128) for batch in (1, 4, 16, 64, 128, 256)],
        cpu_shapes=[(batch, 1, 16, 32, 128, 128) for batch in (1, 4, 16)],
        case=partial(make_case, state_dtype=state_dtype),
        reference=reference_step,
        outputs=["output", "state"],
        variants=[
            *(ours(layout, has_slots=has_slots) for has_slots in (True, False) for layout in layouts),
            *map(fla, layouts),
            *map(flashinfer, layouts),
            *pytorch_peers(eager),
        ],
    )


gdn_decode = make_suite("gdn_decode", torch.float32)
gdn_decode_bf16_state = make_suite("gdn_decode_bf16_state", torch.bfloat16)
