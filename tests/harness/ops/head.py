import torch

import arcweld
from harness.calls import Call, Op


def head_call(device, dtype=torch.bfloat16, *, rows=(3, 50), width=72, vocab=517, seed=0, deviation=3.0, bias=True):
    """A head whose logits have the given deviation. Every seventh token is ignored."""
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape, dtype):
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    tensors = {
        "hidden": normal(*rows, width, dtype=dtype),
        "weight": normal(vocab, width, dtype=dtype).mul_(deviation / max(width, 1) ** 0.5),
        "target": torch.randint(vocab, rows, generator=generator, device=device),
    }
    tensors["target"].view(-1)[3::7] = -100
    if bias:
        tensors["bias"] = normal(vocab, dtype=dtype)
    differentiable = tuple(name for name in tensors if name != "target")
    upstream = normal(*rows, dtype=torch.float32)
    return Call(arcweld.linear_logp, arcweld.reference.linear_logp, tensors, differentiable, upstream)


OPS = [
    Op(
        "linear_logp",
        head_call,
        row_arguments=("hidden", "target"),
        is_for_training=True,
        parameters=("weight", "bias"),
        # The tokens are counted after one in seven has been left out, so each edge appears twice.
        tile_edges={
            "rows": (64, 75, 128, 149, 256, 299, 4096),
            "width": (16, 32, 64, 128, 256),
            "vocab": (8, 64, 128, 192, 256, 384, 2048),
        },
        size_steps={"width": (1, 8)},
        results_not_by_row=("weight", "bias"),
        huge={"rows": (2**19 + 1,), "width": 4096, "vocab": 64},
        any_leading_dimensions=True,
        layout_picks_kernel=("weight",),
    ),
]
