"""The backward of packed adapters: one pass over the upstream gradient, and one over the input."""

import torch
from torch import Tensor

from arcweld._cublas import product
from arcweld._dense.slots import blocks
from arcweld._dense.tiers import PACK, aligned, as_rows, is_fused
from arcweld._library import Args, call_native

# Above it, the kernel's partial sums cost more than a second pass.
LARGEST_FUSED_RANK = 64
ADAPTER_NAMES = [tuple(f"{field}{index}" for field in ("rows", "rank", "scale", "gradient")) for index in range(3)]


class AdapterGradients:
    """Fills the gradient of each `b` that the arguments hold, and gives `grad_xa`, which is `rows @ lora_b`."""

    def __init__(self, rows: Tensor, args: Args) -> None:
        self._args, self._blocks = args, list(blocks(args))
        xa, lora_b = as_rows(args["xa"]), args["lora_b"]
        self._is_fused = (
            rows.dtype == torch.bfloat16
            and rows.numel() > 0
            and is_fused(rows, lora_b, args["lora_a"])
            and all(
                outs.start % PACK == 0 < outs.stop - outs.start and ranks.stop - ranks.start <= LARGEST_FUSED_RANK
                for _, outs, ranks in self._blocks
            )
        )
        if self._is_fused:
            self.grad_xa = xa.new_empty(*xa.shape)
            self._run("b", {"grad_out": aligned(rows), "xa": aligned(xa), "lora_b": lora_b})
            return
        self.grad_xa = product(rows, lora_b, rows.dtype)
        if wanted := [each for each in self._blocks if args[f"grad_{each[0].b}"] is not None]:
            packed = product(rows.T, xa, torch.float32)
            for slot, outs, ranks in wanted:
                torch.mul(packed[outs, ranks], args[slot.scale], out=args[f"grad_{slot.b}"])

    def fill_a(self, x: Tensor) -> None:
        """Those of each `a`."""
        wanted = [(out, ranks) for slot, _, ranks in self._blocks if (out := self._args[f"grad_{slot.a}"]) is not None]
        if wanted and self._is_fused:
            self._run("a", {"x": aligned(x)})
        elif wanted:
            packed = product(self.grad_xa.T, x, torch.float32)
            for out, ranks in wanted:
                out.copy_(packed[ranks])

    def _run(self, side: str, call: Args) -> None:
        args = self._args
        call["grad_xa"], call["layers"] = self.grad_xa, len(self._blocks)
        for (slot, outs, ranks), names in zip(self._blocks, ADAPTER_NAMES, strict=False):
            gradient = args[f"grad_{getattr(slot, side)}"]
            call.update(
                zip(names, (outs.stop - outs.start, ranks.stop - ranks.start, args[slot.scale], gradient), strict=True)
            )
        call_native(f"adapters_backward_{side}", call)
