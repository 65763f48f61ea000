"""What a step in FP8 is checked against, and its variants."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from torch import nn

from arcweld import reference
from arcweld._dense.precisions import fits_fp8
from arcweld.bench._peers import gpu_peer
from arcweld.bench._step.variants import Loss, compiled, plain, with_arcweld
from arcweld.bench._suite import Variant


def _dense_layers(model: Any) -> list[nn.Linear]:
    layers = ((name, each) for name, each in model.base_model.named_modules() if isinstance(each, nn.Linear))
    return [each for name, each in layers if "lora_" not in name and fits_fp8(*each.weight.shape)]


@contextmanager
def emulated(model: Any) -> Iterator[None]:
    """The blocks' layers run the reference's FP8."""
    with ExitStack() as stack:
        for layer in _dense_layers(model):
            forward = partial(reference.linear, weight=layer.weight, bias=layer.bias, precision="fp8")
            stack.enter_context(mock.patch.object(layer, "forward", forward))
        yield


@contextmanager
def with_torchao(recipe: str, model: Any, mode: str | None = None) -> Iterator[Loss]:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    layers, config = set(_dense_layers(model)), Float8LinearConfig.from_recipe_name(recipe)
    convert_to_float8_training(model, module_filter_fn=lambda module, _: module in layers, config=config)
    with compiled(model, mode) as loss:
        yield loss


VARIANTS = (
    Variant("arcweld", partial(with_arcweld, precision="fp8")),
    Variant("arcweld-16-bit", with_arcweld),
    *(
        gpu_peer(f"torchao-{recipe}", partial(with_torchao, recipe), compile=True, requires="torchao.float8")
        for recipe in ("tensorwise", "rowwise")
    ),
    Variant("plain", plain, peer=True),
)
