"""Whose kernels a hybrid's delta nets run. transformers takes those of any package that it finds installed."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any
from unittest import mock

from arcweld.bench._peers import fla_refuses_backward, unchecked_fla

_RULE = "torch_chunk_gated_delta_rule"
_FUNCTIONS = _RULE, "causal_conv1d_fn", "causal_conv1d_forward"


def _replaced_functions(model: Any) -> dict[str, Any]:
    """The PyTorch code of each that a package has taken the place of."""
    from arcweld.integrations._transformers.guards import Skip
    from arcweld.integrations._transformers.host_function import HostFunction

    layers = [each for each in model.modules() if type(each).__name__.endswith("GatedDeltaNet")]
    functions = {}
    for name in _FUNCTIONS if layers else ():
        with suppress(Skip):
            if model.device.type in (host := HostFunction.called_by(type(layers[0]).forward, name)).kernel_devices:
                functions[name] = host.plain
    return functions


@contextmanager
def without_packages(model: Any) -> Iterator[None]:
    """As if none were installed."""
    functions = _replaced_functions(model)
    with mock.patch.multiple(sys.modules[type(model).__module__], **functions) if functions else nullcontext():
        yield


@contextmanager
def with_packages(model: Any) -> Iterator[str | None]:
    """Gives what the report should say of them."""
    if _RULE not in _replaced_functions(model):
        yield None
        return
    note = "its delta rule is flash-linear-attention's"
    if importlib.util.find_spec("flash_qla") is not None:
        note += ", which hands what it can to FlashQLA"
    if fla_refuses_backward():
        note += ", with its check for a Triton that gives wrong gradients turned off"
    # PyTorch 2.11's compiler says that it is exporting, and transformers would then leave the package out.
    is_exporting = "transformers.integrations.hub_kernels.is_torchdynamo_exporting"
    with unchecked_fla(), mock.patch(is_exporting, lambda: False):  # noqa: PT008 (the compiler can't trace a Mock)
        yield note
