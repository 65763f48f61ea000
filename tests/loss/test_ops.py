"""The registered ops behind the losses, and who owns the gradient that a forward pass writes."""

import pytest
import torch
import torch._functorch.config
from torch.utils.checkpoint import checkpoint

import arcweld
from arcweld._loss.launch import _unit_gradients
from harness.ops.loss import grpo_call

ops = torch.ops.arcweld
UNSHARDED = (None, 0, None)


def assert_passes_opcheck(op, *arguments):
    assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.fixture
def tensors(device):
    return grpo_call(device, torch.float32, rows=(2, 5), vocab=40).leaves()


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("name", ["cross_entropy", "z_loss", "distill_loss", "grpo_loss"])
def test_a_loss_passes_opcheck(tensors, name, reduction):
    logits, target = tensors["logits"], tensors["target"]
    teacher = logits.detach().flip(-1) if name == "distill_loss" else None
    policy = (tensors["old_logp"], tensors["advantages"], tensors["ref_logp"], None, 0.2, 0.3, 0.1)
    own = {
        "cross_entropy": (target, -100, 0.5, 30.0, 0.1, 1e-3),
        "z_loss": (target > 3, 0.5),
        "distill_loss": (teacher, None, "reverse_kl", "logits", 2.0, 1.5, 0.5),
        "grpo_loss": (target, None, -100, 1.0, 1.0, *policy),
    }[name]
    op, arguments = getattr(ops, name), (*own, reduction, None, None, *UNSHARDED)
    assert_passes_opcheck(op, logits, *arguments, True)
    assert_passes_opcheck(op, logits.detach(), *arguments, False)

    loss, *_, saved = op(logits.detach(), *arguments, True)
    assert_passes_opcheck(ops.loss_backward, logits.detach(), teacher, saved, torch.full_like(loss, 2))


@pytest.mark.parametrize("everything", [False, True])
def test_token_stats_passes_opcheck(tensors, everything):
    logits, target = tensors["logits"], tensors["target"]
    temperatures = tensors["weights"] if everything else None
    arguments = (target, temperatures, -100, 1.0, 0.5, None, everything, everything, *UNSHARDED, True)
    assert_passes_opcheck(ops.token_stats, logits, *arguments)

    logp, _, entropy, _, saved = ops.token_stats(logits.detach(), *arguments)
    assert_passes_opcheck(ops.token_stats_backward, logits.detach(), saved, logp, None, entropy)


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
