"""The peers that several suites share. A variant whose name ends in `-tuned` is a peer at its fastest setting."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from torch import Tensor

from arcweld.bench._suite import Variant

# The runner captures graphs itself, for every variant alike.
MAX_AUTOTUNE = "max-autotune-no-cudagraphs"

# Larger chunks of Liger's head are no faster.
_CHUNK_TOKENS = 4096
# Liger's `BLOCK_M_TOKEN`, which it leaves out of its autotuning and tells users to change. Its default is 64.
EXPERT_TILE_ROWS = 128

_TILED_KERNELS = (
    "_fused_up_proj_swiglu_kernel",
    "_fused_down_proj_kernel",
    "_moe_bwd_down_proj_kernel",
    "_moe_bwd_dX_expanded_kernel",
)
_autotuned: defaultdict[tuple[str, int], dict[Any, Any]] = defaultdict(dict)


gpu_peer = partial(Variant, peer=True, devices=["cuda"])
liger_peer = partial(gpu_peer, requires="liger_kernel.transformers.functional")


def compiled_peers(function: Callable[..., Any], **options: Any) -> list[Variant]:
    return [
        Variant("compile", function, compile=True, peer=True, **options),
        gpu_peer("compile-tuned", function, compile=MAX_AUTOTUNE, **options),
    ]


def pytorch_peers(function: Callable[..., Any], **options: Any) -> list[Variant]:
    return [Variant("eager", function, peer=True, **options), *compiled_peers(function, **options)]


def chunk_mem_const(tokens: int, weight: Tensor) -> int:
    """Liger's bound on the logits' memory, as a multiple of the hidden states'. Its default of 1 makes tiny chunks."""
    vocab, width = weight.shape
    return math.ceil(vocab / width / math.ceil(tokens / _CHUNK_TOKENS))


@contextmanager
def expert_tiles(rows: int) -> Iterator[None]:
    """Liger's experts with tiles of `rows`. The autotuner's key lacks that size, so each size gets its own cache."""
    from liger_kernel.ops import fused_moe

    routing = partial(fused_moe.compute_routing_metadata, block_m_token=rows)  # Its default was bound at import.
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(fused_moe, BLOCK_M_TOKEN=rows, compute_routing_metadata=routing))
        for name in _TILED_KERNELS:
            stack.enter_context(mock.patch.object(getattr(fused_moe, name), "cache", _autotuned[name, rows]))
        yield


def fla_refuses_backward() -> bool:
    """On Hopper, some Tritons miscompile one of flash-linear-attention's kernels. It has a TileLang one for them."""
    from fla import backends, utils

    is_affected = utils.IS_NVIDIA_HOPPER and utils.TRITON_ABOVE_3_4_0 and not utils.TRITON_ABOVE_3_7_1
    return bool(is_affected and not backends.TileLangBackend.is_available())


@contextmanager
def unchecked_fla() -> Iterator[None]:
    """Has flash-linear-attention run that backward anyway. The benchmark's own check shows what comes of it."""
    if not fla_refuses_backward():
        yield
        return
    warnings.warn("flash-linear-attention runs with its check of Triton's version turned off", stacklevel=1)
    with mock.patch("fla.ops.common.chunk_o.TRITON_ABOVE_3_7_1", True):
        yield
