"""The dense layers' errors."""

import pytest
import torch

import arcweld
from arcweld import Linear, Lora, Norm


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


X = ones(2, 5, 16)
GOOD = {
    "linear": {"x": X, "weight": ones(8, 16)},
    "mlp": {"x": X, "gate": ones(24, 16), "up": ones(24, 16), "down": ones(8, 24)},
    "attention_inputs": {"x": X, "q": ones(128, 16), "k": ones(64, 16), "v": ones(64, 16)}
    | {"cos": ones(5, 32), "sin": ones(5, 32), "head_dim": 64},
}
POSITIONS = torch.zeros(5, dtype=torch.int64)
BAD = {
    "linear": [
        ({"x": [1.0]}, TypeError, "x must be a tensor, but is list"),
        ({"x": X.double()}, TypeError, "x must be .* but is float64"),
        ({"x": ones()}, ValueError, r"x must have shape \[..., K\], but has shape \[\]"),
        ({"weight": None}, TypeError, "weight must be a tensor, but is NoneType"),
        ({"weight": ones(16, 8)}, ValueError, r"weight must have shape \[N, K\] .* but has shape \[16, 8\]"),
        ({"weight": ones(8, 16).float()}, TypeError, "weight must be bfloat16.* but is float32"),
        ({"weight": ones(8, 16).to("meta")}, ValueError, "weight must be on .* but is on meta"),
        ({"bias": ones(16)}, ValueError, r"bias must have shape \[N\] .* but has shape \[16\]"),
        ({"bias": ones(8).half()}, TypeError, "bias must be bfloat16.* but is float16"),
        ({"lora": (ones(4, 16), ones(8, 4), 1.0)}, TypeError, "lora must be a Lora or None, but is tuple"),
        ({"lora": Lora(ones(16, 4), ones(8, 4), 1.0)}, ValueError, r"lora.a must .* but has shape \[16, 4\]"),
        ({"lora": Lora(ones(4, 16), ones(8, 2), 1.0)}, ValueError, r"lora.b must .* but has shape \[8, 2\]"),
        ({"lora": Lora(ones(4, 16).int(), ones(8, 4), 1.0)}, TypeError, "lora.a must be .* but is int32"),
        ({"lora": Lora(ones(4, 16), ones(8, 4), None)}, TypeError, "lora.scale must be a number, but is NoneType"),
        ({"residual": ones(5, 8)}, ValueError, r"residual must have shape .* but has shape \[5, 8\]"),
        ({"residual": ones(2, 5, 8).half()}, TypeError, "residual must be bfloat16 or float32, but is float16"),
    ],
    "mlp": [
        ({"gate": torch.nn.Identity()}, TypeError, "gate must be a tensor or a Linear, but is Identity"),
        ({"up": ones(32, 16)}, ValueError, r"up.weight must have shape .* but has shape \[32, 16\]"),
        ({"up": Linear(ones(24, 16), ones(8))}, ValueError, r"up.bias must have shape .* but has shape \[8\]"),
        ({"up": None}, ValueError, r"down.weight must have shape .*12.* but has shape \[8, 24\]"),
        ({"gate": ones(25, 16), "up": None}, ValueError, "without up, gate.weight must have an even number of rows"),
        ({"down": ones(24, 8)}, ValueError, r"down.weight must have shape .* but has shape \[24, 8\]"),
        ({"kind": "swish"}, ValueError, "kind must be 'silu', .* but is 'swish'"),
        ({"kind": None}, TypeError, "kind must be a string.* but is NoneType"),
        ({"norm": ones(16)}, TypeError, "norm must be a Norm or None, but is Tensor"),
        ({"norm": Norm(ones(8), 1e-6)}, ValueError, r"norm.weight must have shape .* but has shape \[8\]"),
        ({"norm": Norm(None, -1.0)}, ValueError, "norm.eps must be at least 0, but is -1"),
        ({"norm": Norm(None, None)}, TypeError, "norm.eps must be a number, but is NoneType"),
        ({"residual": X}, ValueError, r"residual must have shape .* but has shape \[2, 5, 16\]"),
    ],
    "attention_inputs": [
        ({"x": ones(16)}, ValueError, r"x must have shape \[B, S, K\] or \[S, K\], but has shape \[16\]"),
        ({"head_dim": 0}, ValueError, "head_dim must be positive, but is 0"),
        ({"head_dim": 64.0}, TypeError, "head_dim must be an integer, but is float"),
        ({"k": ones(96, 16)}, ValueError, r"k.weight must have whole heads .* but has shape \[96, 16\]"),
        ({"v": ones(64, 8)}, ValueError, r"v.weight must have shape .* but has shape \[64, 8\]"),
        ({"cos": ones(5, 64), "sin": ones(5, 64)}, ValueError, "cos must have one column for each pair, so at most 32"),
        ({"cos": ones(6, 32), "sin": ones(6, 32)}, ValueError, r"cos must .* S = 5 .* but has shape \[6, 32\]"),
        ({"sin": ones(5, 16)}, ValueError, r"sin must have shape .* but has shape \[5, 16\]"),
        ({"sin": ones(5, 32).float()}, TypeError, "sin must be bfloat16.* but is float32"),
        ({"positions": POSITIONS.float()}, TypeError, "positions must be int32 or int64, but is float32"),
        ({"positions": POSITIONS.expand(3, 5)}, ValueError, r"positions must .* B = 2 .* but has shape \[3, 5\]"),
        ({"q_norm": Norm(ones(128), 1e-6)}, ValueError, r"q_norm.weight must have shape .* but has shape \[128\]"),
        ({"interleaved": 1}, TypeError, "interleaved must be a bool, but is int"),
    ],
}


def moved(value, device):
    if isinstance(value, Linear | Lora | Norm):
        return type(value)(*(moved(each, device) for each in value))
    return value.to(device) if isinstance(value, torch.Tensor) and value.is_cpu else value


@pytest.mark.parametrize(
    ("op", "change", "error", "message"),
    [pytest.param(op, *bad, id=f"{op}-{'-'.join(bad[0])}") for op, cases in BAD.items() for bad in cases],
)
def test_refuses_bad_arguments(device, op, change, error, message):
    with pytest.raises(error, match=f"^{op}: {message}"):
        getattr(arcweld, op)(**{name: moved(value, device) for name, value in (GOOD[op] | change).items()})


def test_refuses_a_negative_limit(device):
    with pytest.raises(ValueError, match="up_limit must be positive, but is -1"):
        arcweld.mlp(**{name: each.to(device) for name, each in GOOD["mlp"].items()}, kind=arcweld.Swiglu(up_limit=-1))


def test_refuses_a_second_derivative():
    x = torch.ones(2, 16, requires_grad=True)
    gate, down = torch.ones(8, 16), torch.ones(16, 4)
    out = arcweld.mlp(x, gate, None, down, norm=Norm(None, 1e-6), residual=x)
    (gradient,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"no second derivatives|differentiate twice"):
        gradient.sum().backward()
