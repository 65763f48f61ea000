"""What the dense layers keep for backward, and the products that they skip."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from operator import itemgetter

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from arcweld._dense import mlp
from harness.calls import assert_same_bits
from harness.ops import dense, fp8

ROWS, DEPTH, INNER, Q_WIDTH, K_WIDTH = 1000, 72, 40, 128, 64
NORM = ("norm",)


def kept(call):
    """For each buffer that backward keeps and that has a row for each token, its width, or its name if it is an input.

    And the bytes of the other new buffers.
    """
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with saved_tensors_hooks(pack, lambda tensor: tensor):
        call.function(**call.leaves(), **call.options)
    names = {tensor.data_ptr(): name for name, tensor in call.tensors.items()}
    by_row, others = Counter(), 0
    for address, tensor in saved.items():
        size = tensor.untyped_storage().nbytes()
        if len(tensor) == ROWS and names.get(address) not in ("cos", "sin"):
            width = size // (ROWS * tensor.itemsize)
            by_row[names.get(address, width if width > 1 else None)] += 1
        elif address not in names:
            others += size
    del by_row[None]  # The norms' statistics.
    return by_row, others


def trained(call):
    return call


@pytest.mark.parametrize(
    ("make", "train", "expected"),
    [
        (partial(dense.linear_call, bias=True, residual=True), trained, ["x"]),
        (partial(dense.linear_call, bias=True, residual=True), dense.frozen, []),
        (dense.mlp_call, trained, ["x", 2 * INNER]),
        (dense.mlp_call, dense.frozen, [2 * INNER]),
        (partial(dense.mlp_call, norms=NORM, residual="x"), trained, ["x", DEPTH, 2 * INNER]),
        (partial(dense.mlp_call, norms=NORM, residual="x", merged=True), dense.frozen, ["x", 2 * INNER]),
        (dense.attention_call, trained, ["x"]),
        (dense.attention_call, dense.frozen, []),
        (partial(dense.attention_call, norms=dense.ATTENTION_NORMS), trained, ["x", DEPTH, Q_WIDTH, K_WIDTH]),
        (partial(dense.attention_call, norms=("norm", "k_norm"), returns_x=True), dense.frozen, ["x", K_WIDTH]),
    ],
    ids=lambda value: getattr(getattr(value, "func", value), "__name__", "keeps"),
)
def test_keeps_only_what_its_gradients_need(device, make, train, expected):
    assert kept(train(make(device, rows=(ROWS,)))) == (Counter(expected), 0)


@pytest.mark.parametrize(
    ("make", "expected", "inputs", "widths"),
    [
        (partial(dense.linear_call, rank=64), ["x"], 1, DEPTH + 40),
        (partial(dense.mlp_call, ranks={"gate": 32, "up": 32, "down": 64}), ["x", 2 * INNER], 2, 2 * DEPTH + 3 * INNER),
        (partial(dense.attention_call, ranks={"q": 32, "v": 32}), ["x"], 1, DEPTH + Q_WIDTH + 2 * K_WIDTH),
    ],
    ids=["linear", "mlp", "attention"],
)
def test_adapters_add_only_tensors_as_wide_as_their_rank(device, make, expected, inputs, widths):
    """The adapters of each input have a rank of 64 in all."""
    by_row, others = kept(dense.frozen(make(device, rows=(ROWS,))))
    assert by_row == Counter([*expected, *[64] * inputs])
    assert others <= 64 * widths * torch.bfloat16.itemsize


def test_autocast_keeps_no_copy_of_a_weight(device):
    with torch.autocast(device.type, torch.bfloat16):
        by_row, others = kept(dense.mlp_call(device, torch.float32, rows=(ROWS,), norms=NORM, residual="x"))
    assert (by_row, others) == (Counter(["x", DEPTH, 2 * INNER]), 0)


@pytest.mark.parametrize(("make", "layers"), [(dense.linear_call, 1), (dense.mlp_call, 3), (dense.attention_call, 3)])
def test_a_frozen_weight_costs_no_product(count_products, make, layers):
    call = make("cpu")
    assert (count_products(call.run), count_products(dense.frozen(call).run)) == (3 * layers, 2 * layers)


@pytest.mark.parametrize(
    ("make", "repeated"),
    [
        (partial(dense.linear_call, residual=True), 0),
        (partial(dense.linear_call, rank=8), 1),
        (partial(dense.mlp_call, norms=NORM, residual="x"), 2),
    ],
    ids=["linear", "linear with an adapter", "mlp"],
)
def test_checkpointing_skips_the_last_product(count_products, make, repeated):
    call = make("cpu")
    checkpointed = partial(call.run, partial(checkpoint, call.function, use_reentrant=False))
    assert count_products(checkpointed) - count_products(call.run) == repeated


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_changes_no_bit(device, use_reentrant):
    call = dense.full_mlp_call(device, dtypes={"lora": torch.float32})
    expected, leaves = call.run(), call.leaves()
    x = leaves.pop("x")
    output = checkpoint(partial(call.function, **leaves, **call.options), x, use_reentrant=use_reentrant)
    output.backward(call.upstream)
    assert_same_bits({"output": output, "x": x.grad} | {name: leaf.grad for name, leaf in leaves.items()}, expected)


@pytest.fixture
def overwrites(monkeypatch):
    """For each backward of an MLP, whether it wrote over the gate and up."""
    seen, decide = [], mlp.is_spent
    monkeypatch.setattr(mlp, "is_spent", lambda *args: seen.append(decide(*args)) or seen[-1])
    return seen


def twice(call):
    """Two backward passes over one graph. The first retains it."""
    leaves = call.leaves()
    output, inputs = call.function(**leaves, **call.options), [leaves[name] for name in call.differentiable]
    for retains in (True, False):
        gradients = torch.autograd.grad(output, inputs, call.upstream, retain_graph=retains)
        yield {"output": output} | dict(zip(call.differentiable, gradients, strict=True))


@pytest.mark.parametrize("make", [dense.full_mlp_call, fp8.mlp_call], ids=["16 bits", "fp8"])
@pytest.mark.parametrize("how", ["plainly", "checkpointed", "offloaded"])
def test_only_the_last_backward_writes_over_the_gate_and_up(device, overwrites, make, how):
    call = make(device, rows=(ROWS,))
    if how == "checkpointed":
        call = replace(call, function=partial(checkpoint, call.function, use_reentrant=False))
    offloading = saved_tensors_hooks(lambda tensor: tensor.to("cpu", copy=True), lambda x: x.to(device, copy=True))
    with offloading if how == "offloaded" else nullcontext():
        assert_same_bits(*twice(call))
    assert overwrites == [False, True]


@pytest.mark.parametrize("pack", [lambda tensor: tensor, torch.Tensor.detach], ids=["itself", "its memory"])
def test_a_tensor_that_a_hook_holds_stays_as_it_was(device, pack):
    call, held = dense.full_mlp_call(device), []
    with saved_tensors_hooks(lambda tensor: held.append((pack(tensor), tensor.clone())) or held[-1], itemgetter(0)):
        results = call.run()
    assert all(torch.equal(*pair) for pair in held)
    assert_same_bits(results, call.run())
