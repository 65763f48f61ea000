"""Hopper's fused products: every tile, schedule and edge.

A product of 60 or more blocks of 256 × 256 runs the persistent kernel, with its epilogue inside. An H100 works on 66
blocks at once, and from 133 up they are claimed from a counter. Smaller products have four smaller tiles.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch

from harness.accuracy import assert_accurate_among_neighbours, locate
from harness.guards import run_on_poisoned_memory
from harness.ops import dense

pytestmark = [pytest.mark.gpu, pytest.mark.unsanitized, pytest.mark.parametrize("gpu", ["hopper"], indirect=True)]
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])

# With 17 blocks across, these rows give each small tile, then 68, 102, 153 and 289 blocks.
ROWS = (1, 7, 63, 64, 65, 127, 129, 257, 512, 1024, 1500, 2049, 4099)
WIDE = {
    "linear": partial(dense.full_linear_call, depth=4168, width=4232),
    "mlp": partial(dense.full_mlp_call, depth=4168, inner=4232),
    "attention": partial(dense.full_attention_call, depth=4168, heads=17, kv_heads=8, head_dim=128),
}
# 65 blocks down, so that a product of any width is persistent.
TALL = (3, 5467)


def check(call):
    """The accuracy rule would miss a few wrong elements among millions, so the worst is bounded too."""
    results = run_on_poisoned_memory(call)
    kind = call.options.get("kind", "silu")
    is_smooth = isinstance(kind, str) and kind != "relu"  # At a kink, a rounding may switch a gradient off.
    assert_accurate_among_neighbours(call, results, each_element=is_smooth)


@HALVES
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("op", WIDE)
def test_any_number_of_rows(gpu, op, rows, dtype):
    check(WIDE[op](gpu, dtype, rows=(rows,)))


@HALVES
def test_every_option_in_the_persistent_kernel(gpu, feature, dtype):
    op, make = feature
    sizes = {"linear": {"width": 392}, "mlp": {"inner": 392}, "attention": {"heads": 5, "kv_heads": 3}}
    check(make(gpu, dtype, rows=TALL, depth=328, **sizes[op]))


def sized(op, has_extras, depth, width):
    if op == "attention":
        make = dense.full_attention_call if has_extras else dense.attention_call
        return partial(make, depth=depth, heads=-(-width // 64), kv_heads=1 + width % 3)
    if op == "mlp":
        return partial(dense.full_mlp_call if has_extras else dense.mlp_call, depth=depth, inner=width)
    return partial(dense.full_linear_call if has_extras else dense.linear_call, depth=depth, width=width)


# Backward swaps the two. An adapter adds a step to K, so each shape runs with and without.
@pytest.mark.parametrize(
    ("has_extras", "dtype"), [(False, torch.bfloat16), (True, torch.float16)], ids=["bare", "full"]
)
@pytest.mark.parametrize(
    ("depth", "width"), [(8, 896), (64, 136), (136, 64), (896, 8), (256, 1024), (960, 264), (1024, 248), (1096, 1096)]
)
@pytest.mark.parametrize("rows", [(129,), TALL], ids=["short", "tall"])
@pytest.mark.parametrize("op", WIDE)
def test_steps_of_k_and_last_tiles(gpu, op, rows, depth, width, has_extras, dtype):
    check(sized(op, has_extras, depth, width)(gpu, dtype, rows=rows))


INVARIANT = WIDE | {
    "bare_linear": partial(dense.linear_call, depth=1096, width=4232),
    "fp32_residual": partial(WIDE["linear"], depth=72, dtypes={"residual": torch.float32}),
    "merged_mlp": partial(WIDE["mlp"], inner=904, merged=True, kind="gelu_tanh"),
    "heads_of_64": partial(WIDE["attention"], depth=328, heads=33, kv_heads=17, head_dim=64, interleaved=True),
    "heads_of_256": partial(WIDE["attention"], depth=328, heads=9, kv_heads=4, head_dim=256, pairs=32),
}


@HALVES
@pytest.mark.parametrize("name", INVARIANT)
def test_a_rows_bits_are_the_same_in_any_batch(gpu, name, dtype):
    """Each batch runs in inference, and is the end of a training batch, so its rows lie elsewhere in their tiles."""
    call = INVARIANT[name](gpu, dtype, rows=(ROWS[-1],))
    whole, failures = call.run(), []
    for rows in ROWS:
        ends = {key: tensor[-rows:] for key, tensor in call.tensors.items() if key in ("x", "residual", "cos", "sin")}
        for key, result in replace(call.with_tensors(**ends), differentiable=()).run().items():
            expected = whole[key][-rows:]
            if not torch.equal(result, expected):
                failures.append(f"{key} of {rows} rows: {locate(result != expected, result, expected)}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def test_forward_has_no_product_of_pytorchs(gpu, full_call, count_products):
    assert count_products(full_call(gpu).forward) == 0
    assert count_products(full_call(gpu, depth=70).forward) > 0
