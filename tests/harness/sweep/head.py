from harness.ops.head import head_call, head_loss_call, head_stats_call, in_chunks, with_class_weights
from harness.ops.head_stats import lists_call
from harness.sweep import head_stats, tokens
from harness.sweep.case import Case


def _draw(dice, maker, **arguments):
    sizes = dice.sizes(
        lambda rows, width, vocab: rows * vocab * (1 + width / 64) + width * (rows + vocab),
        1_200_000,
        aligned=("width",),
        rows=(1, 16, 64, 128, 192, 256, 512, 1024, 4096),
        width=(16, 32, 64, 128, 256, 320, 512, 2048),
        # Past the last two, a chain has several tiles.
        vocab=(8, 64, 128, 192, 256, 384, 2048, 240 * 128, 240 * 192),
    )
    sizes["rows"] = dice.leading(sizes["rows"])
    call = dice.make(maker, deviation=tokens.deviation(dice), bias=dice.one_in(2), **sizes, **arguments)
    if "bias" in call.tensors:
        call = call.with_tensors(bias=call.tensors["bias"] + dice.choice((0, 0, -20, 20)))
    call = tokens.with_banned(dice, tokens.with_ignored(dice, dice.retype(call, "bias")), "bias")
    call = call.with_options(recompute=dice.choice((True, True, False, None, None)), **dice.options(**tokens.SCALING))
    # Two or three chunks, or twice as many in fp32.
    budget = call.tensors["target"].numel() * (sizes["vocab"] + 64 + 6 * sizes["width"])
    return in_chunks(call, budget=budget) if dice.one_in(4) else call


def _logp(dice):
    return Case(tokens.with_temperature(dice, _draw(dice, head_call)), tokens.judge)


def _stats(dice):
    if not dice.one_in(3):
        call = head_stats.with_results(dice, _draw(dice, lists_call, **head_stats.draw_lists(dice)))
        return Case(tokens.with_temperature(dice, call), head_stats.judge)
    call = _draw(dice, head_stats_call, through=tokens.some_stats(dice))
    return Case(tokens.with_temperature(dice, tokens.with_stats(dice, call)), tokens.judge)


def _cross_entropy(dice):
    call = _draw(dice, head_loss_call, reduction=tokens.reduction(dice))
    call = with_class_weights(call) if dice.one_in(3) else call
    return Case(tokens.with_divisor(dice, call.with_options(**dice.options(**tokens.SMOOTHING))), tokens.judge)


DRAWS = {"linear_logp": _logp, "linear_token_stats": _stats, "linear_cross_entropy": _cross_entropy}
