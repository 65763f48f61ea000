import pytest
import torch

import arcweld


@pytest.mark.parametrize("shape", [24, (4, 24)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSNorm", {}),
        ("RMSNorm", {"eps": 1e-3, "elementwise_affine": False}),
        ("LayerNorm", {}),
        ("LayerNorm", {"eps": 1e-3, "bias": False}),
        ("LayerNorm", {"elementwise_affine": False}),
    ],
)
def test_stands_in_for_pytorchs(device, name, options, shape):
    torch.manual_seed(0)
    ours, theirs = (getattr(nn, name)(shape, **options, device=device) for nn in (arcweld.nn, torch.nn))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert repr(ours) == repr(theirs)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())

    def run(module):
        out = module(x)
        return out, *torch.autograd.grad(out, (x, *module.parameters()), upstream)

    x = torch.randn(3, 4, 24, device=device).mul_(1e-3).requires_grad_()  # Small enough for eps to matter.
    upstream = 1e-3 * torch.randn_like(x)
    torch.testing.assert_close(run(ours), run(theirs))


@pytest.mark.parametrize("module", [arcweld.nn.RMSNorm, arcweld.nn.LayerNorm])
def test_a_zero_centered_module_starts_as_the_plain_one(device, module):
    centered = module(16, device=device, zero_centered=True, out_dtype=torch.float32)
    x = torch.arange(32, device=device).bfloat16().view(2, 16)
    assert not centered.weight.any()
    assert torch.equal(centered(x), module(16, device=device)(x.float()))
    assert repr(centered).endswith("zero_centered=True, out_dtype=torch.float32)")


@pytest.mark.parametrize("module", [arcweld.nn.RMSNorm, arcweld.nn.LayerNorm])
def test_a_module_compiles_whole(module):
    norm, x = module(16), torch.arange(32.0).view(2, 16)
    assert torch.equal(torch.compile(norm, fullgraph=True, backend="aot_eager")(x), norm(x))


def test_an_input_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"RMSNorm: the input's shape must end in \[2, 8\], but is \[8, 2\]"):
        arcweld.nn.RMSNorm((2, 8))(torch.ones(8, 2))
