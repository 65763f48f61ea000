"""What the dense layers keep for backward, and the products that they skip."""

import weakref
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from operator import itemgetter

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import arcweld
from arcweld._dense import direct, mlp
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


@pytest.mark.parametrize(
    ("make", "inputs", "layers"), [(dense.linear_call, 1, 1), (dense.mlp_call, 2, 3), (dense.attention_call, 1, 3)]
)
def test_the_weights_of_an_input_cost_one_product_unless_they_are_frozen(count_products, make, inputs, layers):
    call = make("cpu")
    assert (count_products(call.run), count_products(dense.frozen(call).run)) == (2 * layers + inputs, 2 * layers)


def test_autograd_takes_the_weights_gradients_without_a_copy(device):
    call = dense.attention_call(device)
    leaves = call.leaves()
    torch.autograd.backward([*call.function(**leaves, **call.options).values()], [*call.upstream.values()])
    gradients = [leaves[f"{name}_weight"].grad for name in "qkv"]
    assert len({gradient.untyped_storage().data_ptr() for gradient in gradients}) == 1
    # Optimisers call `detach_`, which a view refuses.
    assert all(gradient.detach_().is_contiguous() for gradient in gradients)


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
    assert count_products(partial(call.run, checkpointed(call.function))) - count_products(call.run) == repeated


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_changes_no_bit(device, use_reentrant):
    call = dense.full_mlp_call(device, dtypes={"lora": torch.float32})
    expected, leaves = call.run(), call.leaves()
    x = leaves.pop("x")
    output = checkpoint(partial(call.function, **leaves, **call.options), x, use_reentrant=use_reentrant)
    output.backward(call.upstream)
    assert_same_bits({"output": output, "x": x.grad} | {name: leaf.grad for name, leaf in leaves.items()}, expected)


def checkpointed(function, **options):
    return partial(checkpoint, function, use_reentrant=False, **options)


def offloading(device):
    return saved_tensors_hooks(lambda tensor: tensor.to("cpu", copy=True), lambda x: x.to(device, copy=True))


@pytest.mark.parametrize("how", ["nested", "offloaded outside", "offloaded inside", "selective", "compiled autograd"])
def test_checkpointing_frozen_layers_changes_no_bit(device, how):
    call = dense.frozen(dense.full_mlp_call(device))
    function = call.function

    def offloaded(**arguments):
        with offloading(device):
            return function(**arguments)

    selective = partial(create_selective_checkpoint_contexts, [torch.ops.aten.empty.memory_format])
    run = {
        "nested": checkpointed(checkpointed(function)),
        "offloaded inside": checkpointed(offloaded),
        "selective": checkpointed(function, context_fn=selective),
    }.get(how, checkpointed(function))
    leaves = call.leaves()
    with offloading(device) if how == "offloaded outside" else nullcontext():
        output = run(**leaves, **call.options)
    compiler = torch.compile(backend="eager") if how == "compiled autograd" else None
    with nullcontext() if compiler is None else torch._dynamo.compiled_autograd._enable(compiler):
        results = call.differentiate(output, leaves)
    # Under a dispatch mode, such as the selective one, autograd adds up the gradients of a residual itself.
    with FlopCounterMode(display=False) if how == "selective" else nullcontext():
        assert_same_bits(results, call.run())


def test_checkpointing_keeps_no_frozen_weight_that_was_made_inside_it(device):
    made = []

    def project(x):
        weight = x.new_ones(8, 8)
        made.append(weakref.ref(weight))
        return arcweld.linear(x, weight)

    x = torch.ones(2, 8, device=device, requires_grad=True)
    out = checkpointed(project)(x)
    assert [alive() for alive in made] == [None]
    out.sum().backward()
    assert [alive() for alive in made] == [None, None]
    assert x.grad.eq(8).all()


@pytest.mark.parametrize("name", ["weight", "a", "b"])
def test_a_second_derivative_raises_under_checkpointing(device, name):
    tensors = {
        each: torch.ones(8, 8, device=device, requires_grad=each in ("x", name)) for each in ("x", "weight", *"ab")
    }
    out = checkpointed(lambda x, weight, a, b: arcweld.linear(x, weight, lora=arcweld.Lora(a, b, 1.0)))(**tensors)
    (grad_x,) = torch.autograd.grad(out.sum(), tensors["x"], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(grad_x.sum(), tensors[name])


@pytest.mark.parametrize("name", ["weight", "a", "b"])
def test_a_parameter_that_changes_between_the_passes_raises(device, name):
    tensors = {each: torch.nn.Parameter(torch.ones(8, 8, device=device)) for each in ("x", "weight", *"ab")}
    out = arcweld.linear(tensors["x"], tensors["weight"], lora=arcweld.Lora(tensors["a"], tensors["b"], 1.0))
    tensors[name].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.fixture
def overwrites(monkeypatch):
    """For each backward of an MLP, whether it wrote over the gate and up."""
    seen, decide = [], mlp.is_spent
    for module in (mlp, direct.mlp):
        monkeypatch.setattr(module, "is_spent", lambda tensor: seen.append(decide(tensor)) or seen[-1])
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
        call = replace(call, function=checkpointed(call.function))
    with offloading(device) if how == "offloaded" else nullcontext():
        assert_same_bits(*twice(call))
    assert overwrites == [False, True]


@pytest.mark.parametrize("pack", [lambda tensor: tensor, torch.Tensor.detach], ids=["itself", "its memory"])
def test_a_tensor_that_a_hook_holds_stays_as_it_was(device, pack):
    call, held = dense.full_mlp_call(device), []
    with saved_tensors_hooks(lambda tensor: held.append((pack(tensor), tensor.clone())) or held[-1], itemgetter(0)):
        results = call.run()
    assert all(torch.equal(*pair) for pair in held)
    assert_same_bits(results, call.run())
