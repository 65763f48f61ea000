"""Hopper's fused products: every tile, schedule and edge.

The sizes follow the choices in src/gemm/dense_tiles.h, on 132 multiprocessors. Only the largest tile is persistent
and has its epilogue inside. Its jobs are 256 × 256, of which 66 run at once, and from 133 up they come from a counter.
With the plain epilogue and a deep K, a nearly empty last wave is a second launch.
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

# At these widths, these rows give each small tile but 128 × 64, and then 51, 119 and 289 jobs.
ROWS = (1, 7, 63, 64, 65, 127, 129, 257, 512, 760, 1790, 2049, 4099)
WIDE = {
    "linear": partial(dense.full_linear_call, depth=4168, width=4232),
    "mlp": partial(dense.full_mlp_call, depth=4168, inner=4232),
    "attention": partial(dense.full_attention_call, depth=4168, heads=17, kv_heads=8, head_dim=128),
}
# 33 jobs down. The large tile takes most widths whose last tile is over half full, and 896.
TALL = (3, 2734)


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
    sizes = {"linear": {"width": 904}, "mlp": {"inner": 904}, "attention": {"heads": 7, "kv_heads": 4}}
    check(make(gpu, dtype, rows=TALL, depth=392, **sizes[op]))


@pytest.mark.parametrize("residual", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize(("depth", "width"), [(4168, 2048), (2048, 4168)], ids=["forward", "backward"])
def test_a_tail_of_three_rows(gpu, depth, width, residual):
    check(dense.full_linear_call(gpu, rows=(2051,), depth=depth, width=width, dtypes={"residual": residual}))


def sized(op, has_extras, depth, width):
    if op == "attention":
        make = dense.full_attention_call if has_extras else dense.attention_call
        return partial(make, depth=depth, heads=-(-width // 64), kv_heads=3)
    if op == "mlp":
        return partial(dense.full_mlp_call if has_extras else dense.mlp_call, depth=depth, inner=width)
    return partial(dense.full_linear_call if has_extras else dense.linear_call, depth=depth, width=width)


# Backward swaps the two. An adapter adds a step to K, so each shape runs with and without.
@pytest.mark.parametrize(
    ("has_extras", "dtype"), [(False, torch.bfloat16), (True, torch.float16)], ids=["bare", "full"]
)
@pytest.mark.parametrize(
    ("rows", "depth", "width"),
    [
        *((8202, *sizes) for sizes in [(8, 904), (64, 896), (896, 8), (904, 64), (256, 904)]),
        *((8202, *sizes) for sizes in [(960, 1024), (1024, 1416), (1416, 1096)]),
        (16401, 136, 136),
        *((129, *sizes) for sizes in [(8, 896), (64, 136), (136, 64), (1096, 8)]),
        (257, 1096, 1064),
    ],
)
@pytest.mark.parametrize("op", WIDE)
def test_steps_of_k_and_last_tiles(gpu, op, rows, depth, width, has_extras, dtype):
    check(sized(op, has_extras, depth, width)(gpu, dtype, rows=(rows,)))


INVARIANT = WIDE | {
    "bare_linear": partial(dense.linear_call, depth=1096, width=4232),
    "narrow_linear": partial(WIDE["linear"], depth=1096, width=2040),  # 128 × 64, from 129 to 512 rows.
    "fp32_residual": partial(WIDE["linear"], depth=72, dtypes={"residual": torch.float32}),
    "merged_mlp": partial(WIDE["mlp"], inner=904, merged=True, kind="gelu_tanh"),
    "heads_of_64": partial(WIDE["attention"], depth=328, heads=33, kv_heads=17, head_dim=64, interleaved=True),
    "heads_of_256": partial(WIDE["attention"], depth=328, heads=8, kv_heads=4, head_dim=256, pairs=32),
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
