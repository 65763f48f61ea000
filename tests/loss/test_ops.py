"""Who owns the gradient that a forward pass writes."""

import pytest
import torch
import torch._functorch.config
from torch.utils.checkpoint import checkpoint

import arcweld
from arcweld._loss.launch import _unit_gradients
from harness.calls import assert_same_bits, relative_error
from harness.ops.experts import mlp_call
from harness.ops.head import head_call
from harness.ops.loss import cross_entropy_call, distill_call, grpo_call, z_loss_call


@pytest.fixture
def tensors(device):
    return grpo_call(device, torch.float32, rows=(2, 5), vocab=40).leaves()


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **options)


@pytest.fixture(params=["eager", pytest.param("compiled", marks=pytest.mark.unsanitized)])
def cross_entropy(request):
    return arcweld.cross_entropy if request.param == "eager" else compiled(arcweld.cross_entropy)


def test_backward_hands_over_the_gradient_that_forward_wrote(tensors, cross_entropy):
    _unit_gradients.clear()
    loss = cross_entropy(tensors["logits"], tensors["target"])
    (address,) = (gradient.data_ptr() for gradient in _unit_gradients.values())
    loss.backward()
    assert tensors["logits"].grad.data_ptr() == address
    assert not _unit_gradients


@torch._functorch.config.patch(donated_buffer=False)  # PyTorch's condition for retaining a compiled graph.
@pytest.mark.parametrize("scales", [(1, 1), (1, 4), (4, 1)])
def test_a_second_backward_neither_rewrites_nor_reuses_the_first_gradient(tensors, cross_entropy, scales):
    logits, target = tensors["logits"], tensors["target"]
    (expected,) = torch.autograd.grad(arcweld.cross_entropy(logits, target), logits)
    loss = cross_entropy(logits, target)

    (first,) = torch.autograd.grad(loss, logits, torch.full_like(loss, scales[0]), retain_graph=True)
    assert torch.equal(first, expected * scales[0])
    first.fill_(7)
    (second,) = torch.autograd.grad(loss, logits, torch.full_like(loss, scales[1]), retain_graph=True)
    assert torch.equal(second, expected * scales[1])
    assert (first == 7).all()


def test_a_gradient_lives_no_longer_than_its_graph(tensors):
    logits, target = tensors["logits"], tensors["target"]
    _unit_gradients.clear()
    loss = arcweld.cross_entropy(logits, target)
    assert len(_unit_gradients) == 1
    del loss
    assert not _unit_gradients

    loss = checkpoint(arcweld.cross_entropy, logits, target, use_reentrant=False)
    with torch.no_grad():
        assert torch.equal(arcweld.cross_entropy(logits, target), loss)
    assert not _unit_gradients


@pytest.mark.unsanitized
def test_runs_in_a_graph_compiled_to_reduce_overhead(gpu):
    def step(logits, target):
        return arcweld.cross_entropy(logits * 2, target) * 4

    fast = compiled(step, mode="reduce-overhead")
    for seed in range(4):
        tensors = grpo_call(gpu, torch.float32, seed=seed).leaves()
        logits, target = tensors["logits"], tensors["target"]
        assert torch.equal(*(torch.autograd.grad(run(logits, target), logits)[0] for run in (step, fast)))


def beside_ops_of_several_results(x, expert_ids, weights, gate_up, down, norm, head, target, divisor):
    hidden, _ = arcweld.add_rms_norm(arcweld.moe_mlp(x, expert_ids, weights, gate_up, down), x, norm)
    fused = arcweld.linear_cross_entropy(hidden, head, target, recompute=False, divisor=divisor)
    return fused + arcweld.cross_entropy(torch.nn.functional.linear(hidden, head), target, divisor=divisor)


@pytest.mark.unsanitized
def test_leaves_a_graph_whole_that_is_compiled_to_reduce_overhead(gpu):
    """At these sizes Inductor would split the head's two gradients from their op, and lose track of them."""
    fast = compiled(beside_ops_of_several_results, mode="reduce-overhead")
    for seed in range(4):
        experts = mlp_call(gpu, rows=(512,), k=2, width=256, inner=128, experts=8, seed=seed).leaves()
        head = head_call(gpu, rows=(512,), width=256, vocab=5000, seed=seed).leaves()
        norm = torch.ones(256, dtype=torch.bfloat16, device=gpu, requires_grad=True)
        others = {"norm": norm, "head": head["weight"], "target": head["target"]}
        tensors = experts | others | {"divisor": torch.tensor(50.0 + seed, device=gpu)}
        leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
        expected = torch.autograd.grad(beside_ops_of_several_results(**tensors), leaves)
        for gradient, eager in zip(torch.autograd.grad(fast(**tensors), leaves), expected, strict=True):
            assert relative_error(gradient, eager.double()) < torch.finfo(torch.bfloat16).eps


@pytest.mark.unsanitized
@pytest.mark.parametrize("make", [cross_entropy_call, z_loss_call, distill_call, grpo_call])
def test_takes_two_passes_when_the_compiler_makes_cuda_graphs(device, make):
    call = make(device, torch.float32)
    expected = call.run()
    _unit_gradients.clear()
    leaves = call.leaves()
    output = compiled(call.function, mode="reduce-overhead")(**leaves, **call.options)
    assert not _unit_gradients
    assert_same_bits(call.differentiate(output, leaves), expected)
