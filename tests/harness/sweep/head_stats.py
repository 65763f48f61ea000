"""`linear_token_stats`' further statistics."""

from dataclasses import replace

from harness.ops.head_stats import DIFFERENTIABLE, EVERYTHING, assert_fp32_statistics, with_its_own_top
from harness.sweep import tokens


def draw_lists(dice):
    """The arguments of `lists_call`."""
    return {
        "ids": dice.choice((None, 0, 1, 7, 64, 150)),
        "support": dice.choice((None, None, None, 0, 1, 9, 40, 600)),
        "top_k": dice.choice((0, 0, 0, 1, 5, 32, 70, 256)),
        "through": ("logp", *dice.sample(DIFFERENTIABLE, dice.randint(0, 4))),
    }


def with_results(dice, call):
    call = call.with_options(**{name: name in call.upstream or dice.one_in(3) for name in EVERYTHING})
    if len(call.upstream) > 1 and dice.one_in(3):
        call = replace(call, upstream={name: gradient for name, gradient in call.upstream.items() if name != "logp"})
    return call


def judge(call, results):
    assert_fp32_statistics(results, tokens.judge(with_its_own_top(call, results), results))
