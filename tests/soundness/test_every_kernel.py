"""Small, ragged calls that launch every kernel, for compute-sanitizer to watch.

The calls are made and judged on the CPU, so a sanitizer sees little but Arcweld's kernels. The GoogleTests launch the
one kernel that needs a shard.
"""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

import arcweld
from arcweld._probe import move_bytes
from harness.accuracy import assert_accurate_among_neighbours
from harness.calls import assert_exact
from harness.layouts import LAYOUTS, copy_in_same_layout, stored_transposed
from harness.normals import FLOATS
from harness.ops import (
    dense,
    distill,
    experts,
    fp8,
    gated_delta,
    head,
    head_stats,
    linear_attention,
    loss,
    norm,
    nvfp4,
    pointwise,
    policy,
    rotary,
    routing,
    topk,
)
from harness.sweep.moe import with_counts

BF16, FP16, FP32 = FLOATS
misalign = LAYOUTS["odd start"]


def check(call, device, judge=assert_accurate_among_neighbours):
    results = call.map(partial(copy_in_same_layout, device=device)).run()
    judge(call, {name: copy_in_same_layout(result, "cpu") for name, result in results.items()})


def test_head(device, dtype):
    check(head.head_call("cpu", dtype, rows=(150,)), device)
    check(head.head_stats_call("cpu", dtype, rows=(9,), vocab=200), device)
    check(head.head_loss_call("cpu", dtype, rows=(9,), width=21, vocab=67), device)


def test_head_in_tf32(gpu):
    for maker in (head.head_call, head.head_loss_call):
        check(head.in_tf32(maker("cpu", FP32, rows=(150,))), gpu, head.assert_within_tf32)


def test_head_with_chains_of_several_tiles(device):
    check(replace(head.head_call("cpu", rows=(160,), width=8, vocab=53_700), differentiable=()), device)


@pytest.mark.reads_tma_stores
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_head_with_kept_logits(device, dtype):
    for maker in (head.head_call, head.head_stats_call):
        check(maker("cpu", dtype, rows=(37,), vocab=217, bias=False).with_options(recompute=False), device)


@pytest.mark.reads_tma_stores
@pytest.mark.parametrize("width", [72, 13])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_head_in_three_products(device, dtype, width):
    call = head.head_loss_call("cpu", dtype, rows=(150,), width=width, vocab=217, bias=False, deviation=12.0)
    check(call, device)
    check(head.in_chunks(call), device)
    weighted = head.with_class_weights(head.head_loss_call("cpu", dtype, rows=(150,), width=width, vocab=217))
    for each in (head.in_chunks(weighted), weighted.with_options(recompute=True)):
        check(each.with_options(label_smoothing=0.1), device)


@pytest.mark.parametrize("kind", distill.DIVERGENCES)
def test_distillation(device, kind):
    for dtype, recompute in [(BF16, False), (FP16, True), (FP32, False)]:
        call = distill.linear_distill_call("cpu", dtype, kind=kind, rows=(83,), vocab=217, bias=dtype != BF16)
        check(call.with_options(recompute=recompute, entropy=recompute), device)


def test_distillation_with_chains_of_several_tiles(device):
    call = distill.linear_distill_call("cpu", FP16, kind="jsd", rows=(5,), width=8, teacher_width=8, vocab=25_700)
    check(replace(call, differentiable=()), device)


def test_head_with_lists(device, dtype):
    check(head_stats.lists_call("cpu", dtype, rows=(37,), width=16, vocab=700, top_k=2), device, head_stats.judge)
    for width in (16, 21):
        check(head_stats.support_call("cpu", dtype, rows=(70,), width=width, vocab=9), device)


def test_head_with_long_lists(device):
    check(head_stats.support_call("cpu", rows=(2,), width=8, vocab=67, support=1700), device)
    overflowing = head_stats.lists_call("cpu", rows=(2,), width=8, vocab=700, ids=None, top_k=2)
    overflowing.tensors["bias"][::23] = -50
    check(replace(overflowing, differentiable=()), device, head_stats.judge)


def test_losses(device):
    for maker, dtype in zip(loss.LOSSES.values(), FLOATS * 4, strict=False):
        check(maker("cpu", dtype, rows=(5,), vocab=1037), device)
    for maker in (loss.stats_call, loss.weighted_call, loss.distill_call, loss.near_call, loss.LOSSES["distill_jsd"]):
        check(maker("cpu", FP32, rows=(2,), vocab=40_003, seed=1), device)  # In several slices.


def test_losses_too_long_for_a_cluster(device):
    check(loss.cross_entropy_call("cpu", FP32, rows=(1,), vocab=2**19 + 3), device)
    check(loss.distill_call("cpu", FP32, rows=(1,), vocab=2**18 + 3), device)


def test_sums_over_rows_in_several_blocks(device):
    for maker in (loss.cross_entropy_call, loss.grpo_call):
        check(maker("cpu", rows=(8195,), vocab=3), device)
    for level in ("token", "sequence"):
        check(policy.policy_call("cpu", FP32, level=level), device)
    check(policy.packed(policy.policy_call("cpu", FP32)), device)


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "layer_norm"])
def test_norms(device, name):
    for dtype, parameters in [(BF16, BF16), (BF16, FP32), (FP16, FP16), (FP16, FP32)]:
        check(norm.norm_call(name, "cpu", dtype, dtypes={"weight": parameters, "bias": parameters}), device)
    check(norm.norm_call(name, "cpu", FP32, width=1037), device)
    check(norm.norm_call(name, "cpu", rows=(2,), width=20_008), device)  # In a cluster.
    check(norm.norm_call(name, "cpu", FP32, rows=(1,), width=2**17 + 5), device)  # Through the workspace.


def test_gated_norm(device):
    make = partial(norm.norm_call, "rms_norm", "cpu", gated=True)
    for call in (make(), make(dtypes={"weight": FP32}), make(FP16, width=1037, dtypes={"gate": FP32})):
        check(call, device)
    check(make(rows=(2,), width=20_008), device)  # In a cluster.
    check(make(FP32, rows=(1,), width=2**17 + 5), device)  # Through the workspace.


# One row of 16-byte packs, then one 8-byte pack, then single elements.
RAGGED_ROW = {"rows": (), "cols": 1024 + 4 + 3}


def test_activations(device, dtype):
    for maker in (pointwise.plain_call, pointwise.split_call):
        check(maker("cpu", dtype, **RAGGED_ROW), device)
    check(
        pointwise.merged_call("cpu", dtype, kind=pointwise.SWIGLUS["gpt-oss"], interleaved=True, **RAGGED_ROW), device
    )


def test_copy_fill_and_add(device):
    for name, keys, options in [
        ("fill_", ("out",), {"value": 0.1}),
        ("copy_", ("x", "out"), {}),
        ("add", ("a", "b", "out"), {}),
    ]:
        call = pointwise.writing_call(name, keys, "cpu", **RAGGED_ROW, **options)
        for dtypes in product(FLOATS, repeat=len(keys)):
            typed = {key: call.tensors[key].to(dtype) for key, dtype in zip(keys, dtypes, strict=True)}
            check(call.with_tensors(**typed), device, assert_exact)


def test_rotary(device, dtype):
    for pairs, interleaved in product((16, 12, 6, 5), (False, True)):
        check(rotary.rotary_call("cpu", dtype, pairs=pairs, interleaved=interleaved), device)
    check(rotary.rotary_call("cpu", dtype, name="rotary_", table_rows=7), device)


def dense_calls(dtype):
    in_fp32 = dict.fromkeys(("lora", "norm", "residual", "tables"), FP32)
    for dtypes in ({}, in_fp32):
        yield dense.full_linear_call("cpu", dtype, dtypes=dtypes)
    yield dense.full_mlp_call("cpu", dtype)
    for head_dim, pairs, interleaved in [(64, 32, False), (128, 16, True), (256, 32, False)]:
        angles = {"pairs": pairs, "interleaved": interleaved, "table_rows": 7 if interleaved else None}
        yield dense.full_attention_call("cpu", dtype, rows=(2, 9), head_dim=head_dim, **angles)


@pytest.mark.reads_cublas_stores
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_dense_layers(device, dtype):
    for call in dense_calls(dtype):
        check(call, device)


DENSE_TILES = {
    "64x64": partial(dense.linear_call, rows=(65,), depth=8, width=4232),
    "128x128": partial(dense.linear_call, rows=(129,), depth=8, width=4232),
    "128x64 and 128x128 backward": partial(dense.mlp_call, rows=(129,), depth=8, inner=4232),
    # The persistent tile with each epilogue. There are so many that a block runs one's during the next one's products.
    "residual": partial(dense.full_linear_call, rows=(129,), depth=8, width=25_608),
    "tail": partial(dense.full_linear_call, rows=(2051,), depth=1736, width=2048),
    "backward": partial(dense.linear_call, rows=(129,), depth=25_608, width=8, rank=8),
    "gate": partial(dense.mlp_call, rows=(129,), depth=8, inner=29_704, biases=dense.MLP_LAYERS),
    "heads": partial(dense.full_attention_call, rows=(129,), depth=8, heads=100, head_dim=256, ranks=None),
}


@pytest.mark.gpu
@pytest.mark.reads_cublas_stores
@pytest.mark.parametrize("gpu", ["hopper"], indirect=True)
@pytest.mark.parametrize("name", DENSE_TILES)
def test_dense_tiles(gpu, name):
    check(DENSE_TILES[name]("cpu"), gpu)


def without_cublas(call):
    """On Hopper, cuBLAS runs only in backward: for the layers' parameters, for adapters and for a lone layer."""
    yield replace(call, differentiable=())
    if "weight" not in call.tensors:
        bare = call.without(*(name for name in call.tensors if name.endswith(("_a", "_b"))))
        yield replace(bare, differentiable=("x", *(name for name in dense.ATTENTION_NORMS if name in call.tensors)))


DENSE_KERNELS = {
    "bf16": partial(dense_calls, BF16),
    "fp16": partial(dense_calls, FP16),
    **{name: lambda make=make: [make("cpu")] for name, make in DENSE_TILES.items() if name != "backward"},
    "backward": lambda: [dense.mlp_call("cpu", rows=(129,), depth=25_608, inner=8, width=8)],
}


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["hopper"], indirect=True)
@pytest.mark.parametrize("name", DENSE_KERNELS)
def test_dense_kernels_alone(gpu, name):
    """The same kernels, in calls that initcheck can follow."""
    for call in DENSE_KERNELS[name]():
        for part in without_cublas(call):
            check(part, gpu)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_fp8_layers_without_cublas(device, dtype):
    calls = [fp8.linear_call("cpu", dtype, rank=0), fp8.mlp_call("cpu", dtype, ranks=None)]
    for call in (*calls, fp8.attention_call("cpu", dtype, rows=(2, 9), ranks=None)):
        check(replace(call, differentiable=("x",)), device)


@pytest.mark.reads_cublas_stores
def test_fp8_layers(device, dtype):
    check(fp8.mlp_call("cpu", dtype, rows=(129,), ranks={"down": 16}), device)
    check(fp8.bare_mlp_call("cpu", dtype, rows=(129,), inner=144), device)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["hopper"], indirect=True)
def test_fp8_with_several_tiles_for_each_block(gpu):
    check(replace(fp8.linear_call("cpu", rows=(129,), depth=16, width=25_616), differentiable=()), gpu)


def test_routing(device, dtype):
    for maker in (routing.dispatch_call, routing.combine_call):
        for sizes in ({"k": 2}, {"k": 3}, {"k": 5}, {"width": 21}):
            check(maker("cpu", dtype, **sizes), device)


def test_plans_in_several_blocks(device):
    for maker in (routing.dispatch_call, routing.combine_call):  # Their ids differ in dtype.
        check(maker("cpu", rows=(401,), width=8), device)


def test_grouped_linear(device, dtype):
    call = experts.linear_call("cpu", dtype, rows=(75,), experts=3)
    check(call, device)
    check(stored_transposed(with_counts(call), "weight"), device)
    check(experts.linear_call("cpu", dtype, rows=(9,), depth=21, width=13, experts=2), device)


@pytest.mark.reads_tma_stores
def test_moe_mlp(device, dtype):
    call = experts.mlp_call("cpu", dtype, experts=3)
    check(call, device)
    check(stored_transposed(call, "gate_up", "down"), device)
    check(replace(stored_transposed(call, "gate_up", "down"), differentiable=()), device)
    check(experts.mlp_call("cpu", dtype, rows=(5,), width=21, inner=13, experts=2), device)


@pytest.mark.reads_tma_stores
def test_moe_mlp_with_biases(device, dtype):
    check(stored_transposed(experts.biased_mlp_call("cpu", dtype, experts=3), "gate_up", "down"), device)
    check(experts.biased_mlp_call("cpu", dtype, experts=3, interleaved=False), device)
    check(experts.biased_mlp_call("cpu", dtype, rows=(5,), width=21, inner=13, experts=2), device)


def test_causal_conv1d(device, dtype):
    for sizes in ({"rows": (2, 37)}, {"rows": (75,)}, {"rows": (75,), "channels": 13, "width": 3}):
        check(linear_attention.conv_call("cpu", dtype, **sizes), device)


@pytest.mark.reads_cublas_stores
def test_chunked_delta_rule(device):
    for rows in ((2, 70), (90,)):
        check(linear_attention.rule_call("cpu", rows=rows), device)


def test_chunked_delta_rule_on_its_kernels(gpu):
    if arcweld.backend(gpu) != "hopper":
        pytest.skip("only Hopper has them")
    for sizes in ({"rows": (1, 260)}, {"rows": (90,), "name": "chunked_delta_rule", "layout": "vk"}):
        call = linear_attention.rule_call("cpu", **sizes, **linear_attention.FUSED_HEADS)
        check(call, gpu, linear_attention.assert_within_bf16_bounds)


@pytest.mark.parametrize("state_dtype", FLOATS, ids=str)
def test_gated_delta_rule(device, state_dtype):
    make = partial(gated_delta.delta_call, "cpu", state_dtype=state_dtype)
    for key_size in (40, 68, 132):
        call = gated_delta.slotted_call("cpu", state_dtype=state_dtype, key_size=key_size)
        check(call.with_tensors(state=misalign(call.tensors["state"])), device)
    for layout in ("kv", "vk"):
        for key_size in (40, 68, 132):
            check(make(layout=layout, key_size=key_size), device)
        for rows in (16, 70):  # More heads take wider tiles.
            check(make(layout=layout, rows=(rows,), tokens=1, key_size=68, value_size=132), device)


def test_top_k(device, dtype):
    for maker in (topk.topk_call, topk.pages_call):
        for k in (16, 40):
            check(maker("cpu", dtype, width=1037, k=k), device)


def test_nvfp4(device, dtype):
    sizes = {"rows": (37,), "cols": 80}
    for rounding, layout in product(["nearest", "flashrt"][: 1 + (dtype == BF16)], (torch.clone, misalign)):
        judge = assert_exact if rounding == "flashrt" else nvfp4.assert_exact_given_the_product
        check(nvfp4.split_call("cpu", dtype, rounding=rounding, **sizes).map(layout), device, judge)
        check(nvfp4.plain_call("cpu", dtype, rounding=rounding, **sizes).map(layout), device, assert_exact)
    check(nvfp4.dequantize_call("cpu", dtype, **sizes), device, assert_exact)


@pytest.mark.parametrize(("read", "written"), [(0, 0), (1037, 1037), (5 << 20, 21)])
def test_the_benchmarks_floor(gpu, read, written):
    source, destination = torch.arange(read).byte(), torch.zeros(written, dtype=torch.uint8).to(gpu)
    move_bytes(source.to(gpu), destination, dependent_launch=True)
    assert torch.equal(destination.cpu()[:16], source[: min(written, 16)])
