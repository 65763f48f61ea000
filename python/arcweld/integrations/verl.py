"""verl's fused head, on `arcweld.linear_token_stats`."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from arcweld._arguments import BOOL, optional, require
from arcweld._head.api import linear_token_stats
from arcweld._softmax.shard import VocabShard
from arcweld.integrations import transformers
from arcweld.integrations._hosts import require_function, unknown_release
from arcweld.integrations._imports import when_imported

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["apply"]

_MODULE, _HOOK = "verl.utils.kernel.linear_cross_entropy", "linear_cross_entropy"
_PARAMETERS = "hidden, weight, labels, temperature, reduction, dist_process_group"
_PATCHER, _PREPARE = "verl.models.transformers.monkey_patch", "patch_forward_with_backends"
_PREPARE_PARAMETERS = "model, use_fused_kernels, fused_kernels_backend"
_MEGATRON = "verl.models.mcore.model_forward_fused"
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"none": lambda logp: logp, "sum": Tensor.sum, "mean": Tensor.mean}

# Each model class's `forward` from before verl replaced it, by name.
_own_forwards: dict[tuple[str, str], Callable[..., Any]] = {}
# The last `apply`'s. They aren't bound to the hook, since modules may hold it from an earlier one.
_defaults: dict[str, Any] = {}
# What the running model's head has beyond the weight that verl passes.
_head_options: ContextVar[dict[str, Any] | None] = ContextVar("arcweld_head_options", default=None)


def apply(*, models: bool = False, recompute: bool | None = None) -> None:
    """Replaces verl's `linear_cross_entropy` in this process, so call it in every worker, before it builds a model.

    Args:
        models: Whether each transformers model that verl then builds also gets `transformers.apply`.
        recompute: As for `arcweld.linear_token_stats`.

    Raises:
        ModuleNotFoundError: verl isn't installed.
        RuntimeError: This release of verl has another hook.
    """
    require("apply", BOOL, models=models)
    require("apply", optional(BOOL), recompute=recompute)
    _defaults["recompute"] = recompute
    require_function("verl", f"{_MODULE}:LinearCrossEntropy", _PARAMETERS)
    original = vars(sys.modules[_MODULE]).get(_HOOK)
    if original is None:
        raise unknown_release("verl", f"{_MODULE} has no {_HOOK}")
    patcher = import_module(_PATCHER)
    prepare = inspect.unwrap(getattr(patcher, _PREPARE, apply))
    if ", ".join(inspect.signature(prepare).parameters) != _PREPARE_PARAMETERS:
        raise unknown_release("verl", f"{_PATCHER} must have {_PREPARE}({_PREPARE_PARAMETERS})")
    setattr(patcher, _PREPARE, functools.wraps(prepare)(functools.partial(_prepare, prepare, models)))
    # The Megatron modules bind the name when they are imported, which may have happened already.
    for name, module in list(sys.modules.items()):
        if name.startswith("verl.") and getattr(module, "__dict__", {}).get(_HOOK) is original:
            setattr(module, _HOOK, _linear_cross_entropy)
    when_imported(_MEGATRON, _guard_megatron)


def _prepare(
    prepare: Callable[..., None],
    models: bool,
    model: Any,
    use_fused_kernels: bool = False,
    fused_kernels_backend: str | None = None,
) -> None:
    """verl's last change to a new model. Its fused `forward` knows nothing of a soft cap, a scale or a bias."""
    from arcweld.integrations._transformers.tracing import trace_head

    cls = type(model)
    is_fused = use_fused_kernels and hasattr(model, "lm_head")
    if is_fused:
        options = trace_head(model, _own_forwards.setdefault((cls.__module__, cls.__name__), cls.forward))
        is_plain = options == {"logit_scale": 1.0, "softcap": None} and model.lm_head.bias is None
        if not is_plain and fused_kernels_backend != "triton":
            raise ValueError(
                f"verl's {fused_kernels_backend} backend would drop the soft cap, scale or bias of a {cls.__name__}'s "
                "logits: set fused_kernel_options.impl_backend=triton"
            )
        model._arcweld_head_options = options
    prepare(model, use_fused_kernels, fused_kernels_backend)
    if is_fused and fused_kernels_backend == "triton":
        cls.forward = _with_head_options(cls.forward)
    if models:
        transformers.apply(model, **_defaults)


def _with_head_options(fused_forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fused_forward)
    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        options = getattr(model, "_arcweld_head_options", {})
        token = _head_options.set(options | {"bias": model.lm_head.bias})
        try:
            return fused_forward(model, *args, **kwargs)
        finally:
            _head_options.reset(token)

    return forward


def _guard_megatron(module: Any) -> None:
    patch = inspect.unwrap(module.patch_fused_forward)

    @functools.wraps(patch)
    def patch_fused_forward(model: Any) -> None:
        if cause := _megatron_obstacle(module._get_patching_model(model)):
            raise ValueError(f"verl's fused Megatron forward would drop {cause}: set use_fused_kernels=False")
        patch(model)

    module.patch_fused_forward = patch_fused_forward


def _megatron_obstacle(model: Any) -> str | None:
    """What comes between the product and the logits. Only a pipeline's last stage has a head."""
    if (head := getattr(model, "output_layer", None)) is None:
        return None
    # A soft cap is a class that is mixed into the head's.
    if not head.forward.__module__.startswith("megatron.core."):
        return f"what {head.forward.__qualname__} does to the logits, such as a soft cap"
    if getattr(head, "bias", None) is not None and head.bias.numel():
        return "the head's bias"
    probe = torch.tensor([1.0, 1e4], device="cpu")
    is_scaled = hasattr(model, "_scale_logits") and not torch.equal(model._scale_logits(probe.clone()), probe)
    return "the logits' scale" if is_scaled else None


def _linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: "ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor | None]:
    """Flat log-probs, which `reduction` applies to, and flat entropies."""
    reduce = _REDUCTIONS.get(reduction.lower())
    if reduce is None:
        raise ValueError(f"linear_cross_entropy: reduction must be one of {list(_REDUCTIONS)}, but is {reduction!r}")
    is_whole = dist_process_group is None or dist_process_group.size() == 1
    shard = None if is_whole else _equal_shard(dist_process_group, len(weight))
    # Megatron's hidden states are [tokens, 1, H], and its labels [1, tokens].
    options = {"temperature": temperature, "shard": shard, **_defaults, **(_head_options.get() or {})}
    stats = linear_token_stats(hidden.flatten(0, -2), weight, labels.flatten(), **options)
    return reduce(stats.logp), stats.entropy


@functools.cache
def _equal_shard(group: "ProcessGroup", size: int) -> VocabShard:
    """Cached, since making one synchronises. verl's callers sum the hidden gradient, in a reduce-scatter."""
    return VocabShard(group, group.rank() * size, size, group.size() * size, reduce_hidden_grad=False)
