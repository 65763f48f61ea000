"""A model's linear layers, bare or under PEFT's LoRA, as the dense ops take them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import arcweld
from arcweld.integrations._transformers.guards import (
    UNSERVED,
    Skip,
    child_of,
    is_hooked,
    is_linear,
    is_served,
    parameter_of,
    warn_of_fallback,
)
from arcweld.integrations._transformers.lora import active_adapters, is_idle, is_lora, unmerge_if_disabled
from arcweld.integrations._transformers.precision import precision_of
from arcweld.integrations._transformers.source import Forward, Source
from arcweld.integrations._transformers.swap import Patch, host_class

LINEAR_LAYER = "a linear layer"
_HOOKED = "it, or a layer inside it, is hooked, wrapped or sharded by itself"


class _Adapter(NamedTuple):
    name: str
    a: Tensor
    b: Tensor
    bias: Tensor | None
    scale: float


class _Layer(NamedTuple):
    """`has_dropout` holds while the adapters are disabled too, so that a policy and its reference round alike."""

    weight: Tensor
    bias: Tensor | None
    adapters: list[_Adapter]
    has_dropout: bool


def _will_be_served(module: nn.Module, tensor: Any) -> bool:
    """FSDP2 makes a weight whole for the call, and a model may still be without its weights."""
    if getattr(module, "_is_fsdp_managed_module", False):
        tensor = getattr(tensor, "_local_tensor", tensor)
    return is_served(tensor) or tensor.is_meta


def _read_bare(module: Any, is_call: bool) -> tuple[Tensor, Tensor | None] | str:
    if isinstance(module, nn.Module) and is_hooked(module):
        return _HOOKED
    # A subclass may compute its weight on each read.
    if type(module) is not nn.Linear:
        return f"it is a {type(module).__module__}.{type(module).__name__}, and not a plain torch.nn.Linear"
    weight, bias = parameter_of(module, "weight"), parameter_of(module, "bias")
    takes = is_served if is_call else functools.partial(_will_be_served, module)
    return (weight, bias) if takes(weight) and (bias is None or takes(bias)) else UNSERVED


def _read(module: Any, is_call: bool = True) -> _Layer | str:
    """What a call of the module would compute now, or why it has to be called."""
    is_adapted = type(module) is not nn.Linear and is_lora(module)
    if is_adapted and is_hooked(module):
        return _HOOKED
    if is_adapted and is_call:
        unmerge_if_disabled(module)
    base_layer = module._modules["base_layer"] if is_adapted else module
    if isinstance(base := _read_bare(base_layer, is_call), str):
        return base
    if not is_linear(base_layer):
        return "something has replaced PyTorch's linear"
    if not is_adapted:
        return _Layer(*base, [], False)
    children, adapters, has_dropout = module._modules, [], False
    for name in active_adapters(module):
        if name in module.lora_variant or type(scale := module.scaling[name]) not in (float, int):
            return "it has a variant of LoRA, such as DoRA"
        if isinstance(a := _read_bare(children["lora_A"]._modules[name], is_call), str):
            return a
        if isinstance(b := _read_bare(children["lora_B"]._modules[name], is_call), str):
            return b
        if a[1] is not None:
            return "its adapter's first layer has a bias"
        adapters.append(_Adapter(name, a[0], *b, scale))
        has_dropout = has_dropout or not is_idle(children["lora_dropout"]._modules[name])
    return _Layer(*base, [] if module.disable_adapters else adapters, has_dropout)


def linear_obstacle(module: nn.Module) -> str | None:
    """Why the module will have to be called, as far as that shows outside a call of the model."""
    return layer if isinstance(layer := _read(module, is_call=False), str) else None


def _as_one_product(layer: _Layer) -> arcweld.Linear:
    weight, bias, adapters, _ = layer
    if not adapters:
        return arcweld.Linear(weight, bias)
    for adapter in adapters:
        if adapter.bias is not None:
            term = adapter.bias * adapter.scale
            bias = (term if bias is None else bias + term).to(weight.dtype)
    if len(adapters) == 1:
        return arcweld.Linear(weight, bias, arcweld.Lora(adapters[0].a, adapters[0].b, adapters[0].scale))
    a, b = torch.cat([each.a for each in adapters]), torch.cat([each.b * each.scale for each in adapters], 1)
    return arcweld.Linear(weight, bias, arcweld.Lora(a, b, 1.0))


def as_linear(module: Any) -> arcweld.Linear | None:
    """None unless it is one product that needn't be called."""
    layer = _read(module)
    return None if isinstance(layer, str) or layer.has_dropout else _as_one_product(layer)


def children_as_linear(module: nn.Module, names: Iterable[str]) -> tuple[list[arcweld.Linear], str | None] | None:
    """With their precision, which one op needs them to share."""
    layers, precisions = [], []
    for name in names:
        child = child_of(module, name)
        if (layer := as_linear(child)) is None:
            return None
        layers.append(layer)
        precisions.append(precision_of(child))
    return (layers, precisions[0]) if len(set(precisions)) == 1 else None


def project(module: Any, x: Tensor) -> Any:
    """`module(x)`."""
    layer = _read(module) if is_served(x) else UNSERVED
    if isinstance(layer, str):
        warn_of_fallback(LINEAR_LAYER, layer)
        return module(x)
    if not layer.has_dropout:
        weight, bias, lora = _as_one_product(layer)
        return arcweld.linear(x, weight, bias, lora=lora, precision=precision_of(module))
    out = arcweld.linear(x, layer.weight, layer.bias, precision=precision_of(module))
    for name, a, b, bias, scale in layer.adapters:
        # On a GPU, the numbers that dropout draws depend on the dtype.
        x = module._cast_input_dtype(x, a.dtype)
        low_rank = arcweld.linear(module.lora_dropout[name](x), a).to(out.dtype)
        bias = None if bias is None else (bias * scale).to(out.dtype)
        out = arcweld.linear(low_rank, (b * scale).to(out.dtype), bias, residual=out)
    return out


def is_autocast(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def can_add(residual: Tensor, x: Tensor, layer: arcweld.Linear) -> bool:
    """Whether an op's `residual` gives what PyTorch's sum would, when its last `layer` has the rows of `x`."""
    dtype = torch.get_autocast_dtype("cuda" if x.is_cuda else "cpu") if is_autocast(x) else x.dtype
    if not is_served(residual) or residual.dtype not in (dtype, torch.float32):
        return False
    return residual.shape == (*x.shape[:-1], layer.weight.shape[0])


def linear_children(module: nn.Module) -> tuple[str, ...]:
    """The names of those that are linear layers of any kind, or PEFT's wrappers of one."""
    children = module.named_children()
    return tuple(name for name, child in children if isinstance(child._modules.get("base_layer", child), nn.Linear))


def route(source: Source, names: Iterable[str]) -> tuple[str, ...]:
    """Sends the calls of these children through `project`. Returns the names of those that it found."""
    return tuple(name for name in names if source.replace(f"self.{name}(X)", f"FUSED(self.{name}, X)", project))


def or_only_layers(plan: Callable[[Any], Patch | None]) -> Callable[[Any], Patch | None]:
    """A module that `plan` skips still gets its linear layers."""

    def try_plan(module: nn.Module) -> Patch | None:
        try:
            return plan(module)
        except Skip as reason:
            return _route_only(host_class(module).forward, linear_children(module), str(reason))

    return try_plan


@functools.cache
def _route_only(forward: Forward, children: tuple[str, ...], reason: str) -> Patch:
    source = Source(forward)
    if not (layers := route(source, children)):
        raise Skip(reason)
    return Patch(None, source.build(), layers, skipped=reason)
