from dataclasses import replace
from functools import partial

import torch

from harness.ops.linear_attention import BY_TOKEN, assert_within_bf16_bounds, conv_call, rule_call
from harness.sweep.case import Case


def _sequences(dice, count, length):
    """Half the time they are packed, with any lengths and with tokens outside them."""
    if dice.one_in(2):
        return {"rows": (count, length)}
    bounds = sorted(dice.randint(0, length) for _ in range(count + 1))
    return {"rows": (length,), "bounds": [0, *bounds[1:-1], length] if dice.one_in(2) else bounds}


def _case(dice, call, *optional):
    call = dice.retype(dice.drop(call, "initial_state", *optional), *BY_TOKEN[:2], *BY_TOKEN[3:-1], *optional)
    if dice.one_in(3):
        call = replace(call, upstream={"out": call.upstream["out"]}).with_options(return_state=dice.one_in(2))
    return Case(dice.retype(call, "initial_state", "weight", "dt_bias"), never_broadcast=("cu_seqlens",))


def _rule(name, dice):
    return (_fused_rule if dice.one_in(2) else _composed_rule)(name, dice)


def _composed_rule(name, dice):
    sizes = dice.sizes(
        # The reference takes a token at a time.
        lambda count, length, heads, group, key_size, value_size: (
            length * (count * heads * group * key_size * value_size + 8000)
        ),
        1_500_000,
        aligned=("key_size", "value_size"),
        count=(1, 2, 8),
        length=(1, 64, 128, 192),
        heads=(1, 2, 4),
        group=(1, 2, 4),
        key_size=(8, 64, 128),
        value_size=(8, 64, 128),
    )
    sizes |= _sequences(dice, sizes.pop("count"), sizes.pop("length"))
    # A key of one element normalises to its sign, whose gradient of 0 has no relative error.
    sizes |= {"value_heads": sizes["heads"] * sizes.pop("group"), "key_size": max(sizes["key_size"], 2)}
    sizes["value_size"] -= sizes["key_size"] == sizes["value_size"] == 128  # Those are `_fused_rule`'s.
    rates = sorted(dice.choice((1e-4, 0.1, 1.0, 4.0)) for _ in range(2))
    call = dice.make(rule_call, name=name, layout=dice.choice(("kv", "vk")), rates=rates, **sizes)
    if dice.one_in(4):  # Longer keys would make the state blow up.
        call = call.with_tensors(k=call.tensors["k"] / (2 * sizes["key_size"] ** 0.5)).with_options(l2norm=False)
    return _case(dice, call.with_options(**dice.options(scale=(0.3,))))


def _fused_rule(name, dice):
    """What Hopper's kernels take."""
    sizes = dice.sizes(
        lambda count, length, heads, group: length * count * heads * group,
        1500,
        count=(1, 2, 8),
        length=(1, 64, 128, 256),
        heads=(1, 2),
        group=(1, 2, 5),
    )
    sizes |= _sequences(dice, sizes.pop("count"), sizes.pop("length"))
    sizes |= {"value_heads": sizes["heads"] * sizes.pop("group"), "key_size": 128, "value_size": 128}
    rates = sorted(dice.choice((1e-4, 0.1, 1.0, 16.0)) for _ in range(2))
    call = dice.make(rule_call, torch.bfloat16, name=name, layout=dice.choice(("kv", "vk")), rates=rates, **sizes)
    if dice.one_in(4):
        call = call.with_tensors(k=call.tensors["k"] / 16).with_options(l2norm=False)
    call = dice.drop(call.with_options(**dice.options(scale=(0.3,))), "initial_state")
    call = dice.retype(call, *BY_TOKEN[3:-1], "initial_state", "dt_bias")
    # With every key alike and no state, the decay has next to no gradient to measure an error against.
    return Case(call, judge=assert_within_bf16_bounds, never_broadcast=("cu_seqlens", "k"))


def _conv(dice):
    sizes = dice.sizes(
        lambda count, length, channels: count * length * (channels + 8),
        200_000,
        aligned=("channels",),
        count=(1, 2, 8, 300),
        length=(1, 3, 16, 32, 128, 512, 4096),
        channels=(8, 256, 1024, 4096),
    )
    sizes |= _sequences(dice, sizes.pop("count"), sizes.pop("length"))
    call = dice.make(conv_call, width=dice.choice((2, 3, 4, 4)), **sizes, **dice.options(activation=(None,)))
    return _case(dice, call, "bias")


DRAWS = {**{name: partial(_rule, name) for name in ("gdn_chunked", "chunked_delta_rule")}, "causal_conv1d": _conv}
