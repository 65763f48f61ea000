from dataclasses import replace
from functools import partial

import torch

from harness.calls import assert_exact
from harness.ops import nvfp4
from harness.ops.gated_delta import BY_TOKEN, delta_call
from harness.ops.topk import pages_call, topk_call
from harness.sweep.case import Case


def _delta(name, dice):
    sizes = dice.sizes(
        lambda rows, tokens, heads, group, key_size, value_size: (
            rows * (tokens + 1) * heads * group * (key_size * value_size + 64)
        ),
        800_000,
        aligned=("key_size", "value_size"),
        # Enough heads in all take the wider tiles.
        rows=(1, 4, 32, 300),
        tokens=(1, 2, 8),
        heads=(1, 2, 16),
        group=(1, 2, 4),
        key_size=(4, 32, 64, 128, 248),
        value_size=(4, 16, 32, 64, 128, 256, 1016),
    )
    rows, tokens = sizes["rows"], sizes["tokens"]
    sizes |= {"rows": (rows,), "value_heads": sizes["heads"] * sizes.pop("group"), "pool": rows + dice.randrange(3)}
    state_dtype = dice.choice((torch.float32, torch.bfloat16, torch.float16))
    call = dice.make(delta_call, name=name, layout=dice.choice(("kv", "vk")), state_dtype=state_dtype, **sizes)
    call = dice.retype(call, *BY_TOKEN, "dt_bias").with_options(**dice.options(scale=(0.3,), update_state=(False,)))
    state = call.tensors["state"]
    if dice.one_in(4):  # Longer keys would make the state blow up.
        call = call.with_tensors(k=call.tensors["k"] / (2 * sizes["key_size"] ** 0.5)).with_options(l2norm=False)
    if name == "gdn_decode":
        call = call.with_options(**dice.options(softplus_beta=(2.0,), softplus_threshold=(1.0,)))
    if dice.one_in(2):
        slots = torch.randperm(len(state), generator=dice.generator)[:rows].masked_fill(dice.share(rows), -1)
        call = call.with_tensors(slots=slots).with_options(**dice.options(pad_slot=(0,)))
    if dice.one_in(3):
        bounds = torch.tensor(sorted(dice.randint(0, rows * tokens) for _ in range(rows + 1)))
        packed = {key: tensor.flatten(0, 1)[None] for key, tensor in call.tensors.items() if key in BY_TOKEN}
        call = call.with_tensors(cu_seqlens=bounds, **packed)
    if dice.one_in(4):
        call = _with_written(call, step_states=state.new_ones(rows, dice.randint(1, tokens), *state.shape[1:]))
    if dice.one_in(4):
        call = _with_written(call, out=torch.ones_like(call.tensors["v"]))
    return Case(call, never_broadcast=("slots", "cu_seqlens"))


def _with_written(call, **tensors):
    return replace(call.with_tensors(**tensors), written=(*call.written, *tensors))


def _topk(maker, dice):
    sizes = dice.sizes(
        lambda rows, heads, width, k: rows * heads * (width + 4 * k),
        100_000,
        rows=(1, 8, 64, 300),
        heads=(1, 2, 8),
        width=(1, 16, 32, 64, 256, 1024, 2048, 4096, 8192, 32768),
        k=(1, 2, 16, 16, 31, 32, 256, 2048),
    )
    blocks = {"block_size": (1, 7, 128)} if maker is topk_call else {"pages_per_block": (1, 2, 3)}
    call = dice.make(maker, **sizes | {"rows": (sizes["rows"],)}, **dice.options(**blocks))
    score = call.tensors["score"]
    if dice.one_in(3):  # Many ties.
        score = score.div(dice.choice((2, 20))).round()
    if dice.one_in(3):
        score = score.masked_fill(dice.share(score.shape), dice.choice((torch.nan, torch.inf, -torch.inf)))
    return Case(call.with_tensors(score=score, seq_lens=call.tensors["seq_lens"].long()), assert_exact)


def _nvfp4_sizes(dice):
    sizes = dice.sizes(
        lambda rows, blocks: rows * blocks, 6000, rows=(1, 32, 64, 128, 256, 1024), blocks=(1, 4, 16, 64, 128, 1024)
    )
    return {"rows": dice.leading(sizes["rows"]), "cols": 16 * sizes["blocks"]}


def _quantize(makers, dice):
    maker, rounding = dice.choice(makers), dice.choice(("nearest", "nearest", "flashrt"))
    call = dice.drop(dice.make(maker, rounding=rounding, **_nvfp4_sizes(dice)), "global_scale")
    is_exact = maker is nvfp4.plain_call or rounding == "flashrt"
    return Case(call, assert_exact if is_exact else nvfp4.assert_exact_given_the_product)


def _dequantize(dice):
    return Case(dice.drop(dice.make(nvfp4.dequantize_call, **_nvfp4_sizes(dice)), "global_scale"), assert_exact)


DRAWS = {
    **{name: partial(_delta, name) for name in ("gdn_decode", "gated_delta_rule")},
    "block_topk": partial(_topk, topk_call),
    "block_topk_pages": partial(_topk, pages_call),
    "silu_mul_nvfp4": partial(_quantize, [nvfp4.split_call, nvfp4.merged_call]),
    "nvfp4_quantize": partial(_quantize, [nvfp4.plain_call]),
    "nvfp4_dequantize": _dequantize,
}
