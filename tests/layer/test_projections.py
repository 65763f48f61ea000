"""The linear layers that the transformers integration runs, against PyTorch's own autograd."""

import pytest
import torch
from torch import nn

import arcweld
from arcweld._layer.projections import project_gated, project_together
from harness.calls import relative_error


def make_mlp(device, dtype, bias, inner=44):
    torch.manual_seed(0)
    layers = nn.ModuleList([nn.Linear(24, inner, bias), nn.Linear(24, inner, bias), nn.Linear(inner, 24, bias)])
    return layers.to(device, dtype), torch.randn(3, 7, 24).to(device, dtype).requires_grad_()


def fused(layers, x, kind="silu"):
    return project_gated(*project_together(x, layers[:2]), kind, layers[2])


def plain(layers, x, kind="silu"):
    return layers[2](arcweld.gated_activation(layers[0](x), layers[1](x), kind))


def results(mlp, layers, x, **options):
    out = mlp(layers, x, **options)
    wanted = [each for each in (x, *layers.parameters()) if each.requires_grad]
    return out, *torch.autograd.grad(out, wanted, out.detach().cos())


@pytest.mark.parametrize("kind", ["silu", "gelu_tanh", "squared_relu"])
@pytest.mark.parametrize("inner", [44, 45, 64])
def test_only_the_sum_of_the_input_gradient_rounds_otherwise(device, dtype, kind, inner):
    layers, x = make_mlp(device, dtype, bias=True, inner=inner)
    (out, grad_x, *rest), (plain_out, plain_grad_x, *plain_rest) = (
        results(mlp, layers, x, kind=kind) for mlp in (fused, plain)
    )
    assert torch.equal(out, plain_out)
    for actual, expected in zip((grad_x, *rest), (plain_grad_x, *plain_rest), strict=True):
        assert actual.shape == expected.shape
        assert relative_error(actual, expected) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("frozen", ["0.weight", "1.bias", "2.weight", ""])
def test_frozen_parameters_get_no_gradient(frozen):
    layers, x = make_mlp("cpu", torch.float32, bias=True)
    for name, parameter in layers.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    torch.testing.assert_close(results(fused, layers, x), results(plain, layers, x))


def test_the_activation_is_not_kept():
    layers, x = make_mlp("cpu", torch.float32, bias=False)

    def kept_activations(mlp):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
            mlp(layers, x)
        return kept.count(3 * 7 * 44)

    assert (kept_activations(fused), kept_activations(plain)) == (2, 3)


@pytest.mark.parametrize("bias", [False, True])
def test_results_may_be_written_to(bias):
    def clamped(layers, x):
        gate, up = project_together(x, layers[:2])
        return project_gated(gate.clamp_(max=0.5), up, "silu", layers[2]).mul_(2)

    def plain_clamped(layers, x):
        return 2 * layers[2](arcweld.gated_activation(layers[0](x).clamp(max=0.5), layers[1](x)))

    layers, x = make_mlp("cpu", torch.float32, bias)
    torch.testing.assert_close(results(clamped, layers, x), results(plain_clamped, layers, x))
