"""Calls that between them have every option. Each runs small on every back end, and large on Hopper."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from harness.calls import changed
from harness.ops.dense import (
    ATTENTION_LAYERS,
    ATTENTION_NORMS,
    MLP_LAYERS,
    attention_call,
    frozen,
    full_attention_call,
    full_linear_call,
    full_mlp_call,
    linear_call,
    mlp_call,
)
from harness.ops.pointwise import SWIGLUS
from harness.sweep.layer import ACTIVATIONS

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
IN_FP32 = dict.fromkeys(("lora", "norm", "residual", "tables"), FP32)
NORM = ("norm",)


def with_tables(call, view):
    return call.with_tensors(cos=view(call.tensors["cos"]), sin=view(call.tensors["sin"]))


def with_tables_as(view, **options):
    return changed(partial(attention_call, **options), with_tables, view=view)


def with_positions(call, view):
    return call.with_tensors(positions=view(call.tensors["positions"]))


def as_views_of_one_weight(call, names):
    weights = [call.tensors[name] for name in names]
    return call.with_tensors(**dict(zip(names, torch.cat(weights).split([*map(len, weights)]), strict=True)))


def only_differentiating(call, outputs):
    return replace(call, upstream={name: call.upstream[name] for name in outputs}, differentiable=("x", "norm"))


def freezing(call, names):
    return replace(call, differentiable=tuple(name for name in call.differentiable if name not in names))


LINEAR = {
    "bare": linear_call,
    "bias": partial(linear_call, bias=True),
    "residual": partial(linear_call, residual=True),
    "fp32_residual": partial(linear_call, residual=True, dtypes=IN_FP32),
    **{f"rank_{rank}": partial(linear_call, rank=rank) for rank in (1, 8, 16, 20, 64, 256)},
    "bf16_adapter": partial(linear_call, rank=8, dtypes={"lora": BF16}),
    "everything": full_linear_call,
    "everything_in_fp32": partial(full_linear_call, rank=72, dtypes=IN_FP32),
    "frozen": changed(partial(full_linear_call, dtypes=IN_FP32), frozen),
}
MLP = {
    **{kind: partial(mlp_call, kind=kind) for kind in ACTIVATIONS},
    **{name.replace(" ", "_"): partial(mlp_call, kind=kind, biases=MLP_LAYERS) for name, kind in SWIGLUS.items()},
    "up_bias_alone": partial(mlp_call, biases=("up",)),
    "norm": partial(mlp_call, norms=NORM),
    "zero_centered_norm": partial(mlp_call, norms=NORM, zero_centered=NORM, dtypes=IN_FP32),
    "norm_without_weight": changed(partial(mlp_call, norms=NORM), lambda call: call.without("norm")),
    "residual": partial(mlp_call, residual=True),
    "fp32_residual": partial(mlp_call, residual=True, norms=NORM, dtypes=IN_FP32),
    "x_as_residual": partial(mlp_call, residual="x"),
    "x_as_residual_of_a_norm": partial(mlp_call, residual="x", norms=NORM),
    **{f"adapter_on_{name}": partial(mlp_call, ranks={name: 16}) for name in MLP_LAYERS},
    "ranks_1_20_8": partial(mlp_call, ranks={"gate": 1, "up": 20, "down": 8}, dtypes=IN_FP32),
    "ranks_256_64_256": partial(mlp_call, ranks={"gate": 256, "up": 64, "down": 256}, dtypes={"lora": FP16}),
    "merged": partial(mlp_call, merged=True),
    "merged_with_everything": partial(full_mlp_call, merged=True, ranks={"gate": 20}, kind="gelu_tanh"),
    "views_of_one_weight": changed(mlp_call, as_views_of_one_weight, names=("up_weight", "gate_weight")),
    "everything": full_mlp_call,
    "frozen": changed(partial(full_mlp_call, ranks=dict.fromkeys(MLP_LAYERS, 16), dtypes=IN_FP32), frozen),
    "frozen_gate": changed(full_mlp_call, freezing, names=("gate_weight", "up_bias")),
    "frozen_without_adapters": changed(partial(full_mlp_call, ranks=None), frozen),
}
ATTENTION = {
    "bare": attention_call,
    **{f"heads_of_{size}": partial(full_attention_call, head_dim=size) for size in (64, 128, 256, 72)},
    "heads_of_21": partial(full_attention_call, head_dim=21, pairs=7),
    "odd_head_counts": partial(full_attention_call, heads=5, kv_heads=3),
    **{
        f"{2 * pairs}_of_{size}_rotated" + "_interleaved" * interleaved: partial(
            full_attention_call, head_dim=size, pairs=pairs, interleaved=interleaved
        )
        for size, pairs in [(64, 8), (128, 32), (128, 48), (256, 32), (64, 10)]
        for interleaved in (False, True)
    },
    **{f"interleaved_{size}": partial(attention_call, head_dim=size, interleaved=True) for size in (64, 128, 256)},
    "k_bias_alone": partial(attention_call, biases=("k",)),
    **{f"{name}_alone": partial(attention_call, norms=(name,)) for name in ATTENTION_NORMS},
    "zero_centered_k_norm": partial(attention_call, norms=ATTENTION_NORMS, zero_centered=("k_norm",), dtypes=IN_FP32),
    "norms_without_weights": changed(full_attention_call, lambda call: call.without(*ATTENTION_NORMS)),
    **{f"adapter_on_{name}": partial(attention_call, ranks={name: 16}) for name in ATTENTION_LAYERS},
    "ranks_1_20_8": partial(attention_call, ranks={"q": 1, "k": 20, "v": 8}, dtypes=IN_FP32),
    "ranks_256_64_256": partial(attention_call, ranks={"q": 256, "k": 64, "v": 256}, dtypes={"lora": FP16}),
    "positions": partial(attention_call, table_rows=50),
    "shared_int32_positions": changed(
        partial(attention_call, table_rows=50), with_positions, view=lambda positions: positions[0].int()
    ),
    **{
        f"{name}_tables": partial(attention_call, dtypes={"tables": each})
        for name, each in [("bf16", BF16), ("fp16", FP16)]
    },
    "shared_tables": with_tables_as(lambda table: table[0]),
    "tables_with_a_batch_of_1": with_tables_as(lambda table: table[:1]),
    "first_halves_of_tables": with_tables_as(lambda table: table[..., :32], pairs=64),
    "every_other_angle": with_tables_as(lambda table: table[..., ::2], pairs=64, interleaved=True),
    "misaligned_tables": with_tables_as(lambda table: table[..., 1:], pairs=33),
    "views_of_one_weight": changed(attention_call, as_views_of_one_weight, names=("q_weight", "k_weight", "v_weight")),
    "frozen_keys": changed(full_attention_call, freezing, names=("k_weight", "q_bias")),
    "x_returned": partial(attention_call, returns_x=True),
    "x_returned_beside_a_norm": partial(full_attention_call, returns_x=True),
    **{
        f"only_{name}_is_used": changed(
            partial(full_attention_call, returns_x=True), only_differentiating, outputs=[name]
        )
        for name in ("k", "v")
    },
    "frozen": changed(partial(full_attention_call, ranks=dict.fromkeys(ATTENTION_LAYERS, 16), dtypes=IN_FP32), frozen),
}
FAMILIES = {"linear": LINEAR, "mlp": MLP, "attention": ATTENTION}
FEATURES = {f"{op}-{name}": (op, make) for op, makers in FAMILIES.items() for name, make in makers.items()}


@pytest.fixture(params=FEATURES.values(), ids=FEATURES)
def feature(request):
    """The op's name, and a maker of calls."""
    return request.param


@pytest.fixture(params=[full_linear_call, full_mlp_call, full_attention_call], ids=FAMILIES)
def full_call(request):
    """A maker of each op's calls, with biases, adapters, and its norms or its residual."""
    return request.param


@pytest.fixture
def count_products():
    """Counts PyTorch's products in a call of a function. Only a profiler sees inside Arcweld's ops."""

    def count(function):
        with torch.autograd.profiler.profile() as profile:
            function()
        return sum(event.name in ("aten::mm", "aten::addmm", "aten::addmm_") for event in profile.function_events)

    return count
