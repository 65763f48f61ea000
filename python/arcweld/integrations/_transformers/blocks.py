"""The patches for what is inside a decoder layer."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import arcweld
from arcweld._arguments import needs_gradient
from arcweld._layer.projections import project_gated, project_together
from arcweld.integrations._transformers.patching import Forward, Overlay, Patch, is_hooked, is_patched, with_global

_KINDS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLU": "relu",
    "ReLUSquaredActivation": "squared_relu",
    "Sigmoid": "sigmoid",
}
_EXPERT_LAYOUT = {
    "has_gate": True,
    "is_concatenated": True,
    "is_transposed": False,
    "has_bias": False,
    "has_post_expert_norm": False,
}
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_LARGEST_KEY, _LARGEST_VALUE = 256, 1024


def _kind(module: Any) -> str:
    return _KINDS[type(module.act_fn).__name__]


def _activation_obstacle(module: Any) -> str | None:
    name = type(module.act_fn).__name__
    return None if name in _KINDS else f"Arcweld has no {name}"


def _can_fuse_activation(module: Any) -> bool:
    """Asked at each call, since the activation may be swapped or hooked after `apply`."""
    return _activation_obstacle(module) is None and not is_hooked(module.act_fn)


def _norm(_host: Forward) -> Forward:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)
        return arcweld.rms_norm(hidden_states, self.weight, self.variance_epsilon, out_dtype=dtype)

    return forward


def _zero_centered_norm(_host: Forward) -> Forward:
    def forward(self: Any, x: Tensor) -> Tensor:
        return arcweld.rms_norm(x, self.weight, self.eps, zero_centered=True)

    return forward


def _gated_norm(_host: Forward) -> Forward:
    def forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
        normed = arcweld.rms_norm(hidden_states, self.weight, self.variance_epsilon, out_dtype=gate.dtype)
        return arcweld.gated_activation(gate, normed).to(hidden_states.dtype)

    return forward


def _gated_norm_obstacle(norm: Any) -> str | None:
    return None if norm.activation in ("silu", "swish") else f"its gate is {norm.activation}, not SiLU"


def _can_multiply(x: Tensor, *layers: Any) -> bool:
    """Whether backward will pass through these layers, and they are bare products that needn't be called."""
    return needs_gradient(x) and all(
        type(layer) is nn.Linear and type(layer.weight) in (nn.Parameter, Tensor) and not is_hooked(layer)
        for layer in layers
    )


def _mlp(host: Forward) -> Forward:
    def forward(self: Any, x: Tensor) -> Any:
        if not _can_fuse_activation(self):
            return host(self, x)
        if _can_multiply(x, self.gate_proj, self.up_proj, self.down_proj):
            gate, up = project_together(x, (self.gate_proj, self.up_proj))
            return project_gated(gate, up, _kind(self), self.down_proj)
        return self.down_proj(arcweld.gated_activation(self.gate_proj(x), self.up_proj(x), _kind(self)))

    return forward


def _experts(host: Forward) -> Forward:
    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        if not _can_fuse_activation(self):
            return host(self, hidden_states, top_k_index, top_k_weights)
        gate_up, down = self.gate_up_proj, self.down_proj
        out = arcweld.moe_mlp(hidden_states, top_k_index, top_k_weights, gate_up, down, kind=_kind(self))
        return out.to(hidden_states.dtype)

    return forward


def _experts_obstacle(experts: Any) -> str | None:
    for name, expected in _EXPERT_LAYOUT.items():
        if getattr(experts, name, expected) != expected:
            return f"{name} is {not expected}"
    if getattr(experts._apply_gate, "__name__", None) != "_default_apply_gate":
        return "it has an _apply_gate of its own"
    return _activation_obstacle(experts)


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, ...]:
    """`apply_rotary_pos_emb`, whose tables hold each angle twice. `unsqueeze_dim` is the heads' dimension."""
    half = cos.shape[-1] // 2
    angles = cos[..., :half], sin[..., :half]
    return tuple(arcweld.rotary(x.transpose(unsqueeze_dim, 2), *angles).transpose(unsqueeze_dim, 2) for x in (q, k))


def _attention(host: Forward) -> Forward:
    rotating = with_global(host, "apply_rotary_pos_emb", _rotate)

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        layers = [getattr(self, name) for name in _PROJECTIONS]
        if _can_multiply(hidden_states, *layers):
            results = zip(_PROJECTIONS, layers, project_together(hidden_states, layers), strict=True)
            self = Overlay(self, **{name: _knowing(layer, hidden_states, out) for name, layer, out in results})
        return rotating(self, hidden_states, *args, **kwargs)

    return forward


def _knowing(layer: Forward, known: Tensor, result: Tensor) -> Forward:
    return lambda x: result if x is known else layer(x)


def _attention_obstacle(attention: Any) -> str | None:
    """A replacement may rotate in another way. The `kernels` package only wraps transformers' function in a module."""
    rotate = inspect.unwrap(type(attention).forward).__globals__["apply_rotary_pos_emb"]
    source = rotate.__globals__["__name__"] if inspect.isfunction(rotate) else type(rotate).__module__
    return None if source.startswith(("transformers.", "kernels.")) else "something has replaced apply_rotary_pos_emb"


def _decode_step(host_step: Forward, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    """`torch_recurrent_gated_delta_rule`. The cache may keep the old state to roll back to, so the new one is apart."""
    state = options["initial_state"]
    inputs = query, key, value, options["g"], options["beta"], state
    if state is None or options.get("cu_seqlens") is not None or needs_gradient(*inputs):
        return host_step(query, key, value, **options)
    states = state.new_empty((state.shape[0], query.shape[1], *state.shape[1:]))
    l2norm = options["use_qk_l2norm_in_kernel"]
    out = arcweld.gated_delta_rule(*inputs, state_layout="kv", l2norm=l2norm, update_state=False, step_states=states)
    return out, states[:, -1]


def _delta_net(host: Forward) -> Forward:
    name = "torch_recurrent_gated_delta_rule"
    return with_global(host, name, partial(_decode_step, inspect.unwrap(host).__globals__[name]))


def _delta_net_obstacle(layer: Any) -> str | None:
    fits = layer.head_k_dim <= _LARGEST_KEY and layer.head_v_dim <= _LARGEST_VALUE
    return None if fits else f"its heads are larger than {_LARGEST_KEY} × {_LARGEST_VALUE}"


def _can_absorb(norm: Any) -> bool:
    """Whether a layer may use the norm's weight without calling it: nothing wraps, shards or watches it."""
    return is_patched(norm) and not is_hooked(norm)


def _attend(layer: Any, stream: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
    return layer.self_attn(hidden_states=layer.input_layernorm(stream), attention_mask=attention_mask, **kwargs)[0]


def _layer(host: Forward) -> Forward:
    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        norm = self.post_attention_layernorm
        if args or not _can_absorb(norm):
            return host(self, hidden_states, *args, **kwargs)
        attended = _attend(self, hidden_states, **kwargs)
        dtype = torch.promote_types(hidden_states.dtype, norm.weight.dtype)
        normed, stream = arcweld.add_rms_norm(
            attended, hidden_states, norm.weight, norm.variance_epsilon, out_dtype=dtype
        )
        return stream + self.mlp(normed)

    return forward


def _gemma_layer(host: Forward) -> Forward:
    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        norm = self.pre_feedforward_layernorm
        if args or not _can_absorb(norm):
            return host(self, hidden_states, *args, **kwargs)
        attended = self.post_attention_layernorm(_attend(self, hidden_states, **kwargs))
        normed, stream = arcweld.add_rms_norm(
            attended, hidden_states, norm.weight, norm.eps, zero_centered=True, out_dtype=hidden_states.dtype
        )
        return stream + self.post_feedforward_layernorm(self.mlp(normed))

    return forward


_CHILDREN = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
_GEMMA_CHILDREN = (*_CHILDREN, "pre_feedforward_layernorm", "post_feedforward_layernorm")

NORM = Patch("norm", _norm, attributes=("weight", "variance_epsilon"))
ZERO_CENTERED_NORM = Patch("norm", _zero_centered_norm, attributes=("weight", "_norm"))
GATED_NORM = Patch(
    "norm", _gated_norm, attributes=("weight", "variance_epsilon", "activation"), obstacle=_gated_norm_obstacle
)
MLP = Patch(
    "activation", _mlp, attributes=("gate_proj", "up_proj", "down_proj", "act_fn"), obstacle=_activation_obstacle
)
EXPERTS = Patch(
    "experts", _experts, attributes=("gate_up_proj", "down_proj", "act_fn", "num_experts"), obstacle=_experts_obstacle
)
ATTENTION = Patch("rotary", _attention, hooks=("apply_rotary_pos_emb", *_PROJECTIONS), obstacle=_attention_obstacle)
DELTA_NET = Patch("delta_rule", _delta_net, hooks=("torch_recurrent_gated_delta_rule",), obstacle=_delta_net_obstacle)
LAYER = Patch("residual", _layer, attributes=_CHILDREN)
GEMMA_LAYER = Patch("residual", _gemma_layer, attributes=_GEMMA_CHILDREN)
