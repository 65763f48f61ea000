import torch

from harness.ops.distill import KINDS, linear_distill_call
from harness.ops.head import in_chunks
from harness.sweep import tokens
from harness.sweep.case import Case

_SIDE = tokens.SCALING | {"temperature": (0.7, 2.0)}
_OPTIONS = _SIDE | {f"teacher_{name}": values for name, values in _SIDE.items()} | {"beta": (0.1, 0.9)}


def _with_banned(dice, call):
    """The side that weighs may ban more than the other, and the loss stays finite."""
    if "bias" not in call.tensors or not dice.one_in(4):
        return call
    draws = torch.rand(len(call.tensors["bias"]), generator=dice.generator)
    draws[0] = 1
    shares = (0.7, 0.2) if call.options["kind"] == "reverse_kl" else (0.2, 0.7)
    sides = zip(("bias", "teacher_bias"), shares, strict=True)
    return call.with_tensors(
        **{name: call.tensors[name].masked_fill(draws < share, -torch.inf) for name, share in sides}
    )


def _distill(dice):
    widths = (16, 32, 64, 128, 320, 1024)
    sizes = dice.sizes(
        lambda rows, width, teacher_width, vocab: (rows * vocab / 64 + rows + vocab) * (128 + width + teacher_width),
        3_000_000,
        aligned=("width", "teacher_width"),
        rows=(1, 16, 64, 128, 192, 256, 512, 1024),
        width=widths,
        teacher_width=widths,
        # Past the last two, a chain has several tiles.
        vocab=(8, 64, 128, 192, 256, 384, 2048, 132 * 128, 132 * 192),
    )
    sizes["rows"] = dice.leading(sizes["rows"])
    dtype = dice.dtype()
    call = dice.make(
        linear_distill_call,
        dtype,
        teacher_dtype=dice.other_dtype(dtype),
        kind=dice.choice(KINDS),
        reduction=tokens.reduction(dice),
        through=dice.choice((("loss",), ("loss",), ("loss", "entropy"))),
        deviation=tokens.deviation(dice),
        bias=dice.one_in(2),
        **sizes,
    )
    budget = call.tensors["mask"].numel() * (2 * sizes["vocab"] + 128 + 6 * sizes["width"] + 2 * sizes["teacher_width"])
    call = _with_banned(dice, dice.retype(call, "bias", "teacher_bias"))
    call = tokens.with_divisor(dice, tokens.with_mask(dice, call))
    call = call.with_options(**{"teacher_temperature": 1.0} | dice.options(**_OPTIONS))
    call = call.with_options(entropy=call.options["entropy"] or dice.one_in(2), recompute=dice.choice((True, None)))
    return Case(in_chunks(call, budget=budget) if dice.one_in(4) else call, tokens.judge)


DRAWS = {"linear_distill_loss": _distill}
