"""Log-probs from hidden states and the LM head."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import arcweld
from arcweld import reference
from arcweld.bench import Case, Suite, Variant, Work

# Unscaled weights would make the softmax one-hot, which flatters a backward pass.
LOGIT_DEVIATION = 3
TRUTH_CHUNK_LOGITS = 1 << 28


def make_case(tokens: int, width: int, vocab: int, *, dtype: torch.dtype, device: torch.device) -> Case:
    hidden = torch.randn(tokens, width, device=device).to(dtype)
    weight = torch.randn(vocab, width, device=device).mul_(LOGIT_DEVIATION / width**0.5).to(dtype)
    target = torch.randint(vocab, (tokens,), device=device)
    upstream = torch.randn(tokens, device=device)
    operands, per_token, product = hidden.nbytes + weight.nbytes, upstream.nbytes, 2 * tokens * width * vocab
    return Case(
        inputs={"hidden": hidden.requires_grad_(), "weight": weight.requires_grad_(), "target": target},
        upstream=upstream,
        forward=Work(read=operands + target.nbytes, written=per_token, flops=product),
        forward_backward=Work(
            read=operands + target.nbytes + per_token, written=operands + per_token, flops=3 * product
        ),
        max_abs_error={"logp": 2e-4},
    )


def reference_logp(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    if hidden.dtype != torch.float64:
        return reference.linear_logp(hidden, weight, target)
    # Whole float64 logits wouldn't fit, so the truth recomputes them a few rows at a time.
    rows = max(TRUTH_CHUNK_LOGITS // len(weight), 1)
    chunks = zip(hidden.split(rows), target.split(rows), strict=True)
    return torch.cat(
        [checkpoint(reference.linear_logp, part, weight, ids, use_reentrant=False) for part, ids in chunks]
    )


def eager(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return -functional.cross_entropy(functional.linear(hidden, weight).float(), target, reduction="none")


def torch_chunked(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions()  # type: ignore[attr-defined,unused-ignore]
    loss: Tensor = functional.linear_cross_entropy(  # type: ignore[attr-defined,unused-ignore]
        hidden, weight, target, reduction="none", options=options
    )
    return -loss.float()


def liger(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    loss: Tensor = liger_fused_linear_cross_entropy(hidden, weight, target, reduction="none")
    return -loss


def cut_cross_entropy(name: str, *, filter_eps: str | None) -> Variant:
    def forward(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        from cut_cross_entropy import linear_cross_entropy

        loss: Tensor = linear_cross_entropy(hidden, weight, target, reduction="none", filter_eps=filter_eps)
        return -loss

    return Variant(name, forward, peer=True, requires="cut_cross_entropy", devices=["cuda"])


def pad_vocabulary(hidden: Tensor, weight: Tensor, target: Tensor) -> dict[str, Tensor]:
    """An odd row stride in the logits would slow cuBLAS several times over, and make the floor easy to beat."""
    rows = torch.arange(-(-len(weight) // 64) * 64, device=weight.device) % len(weight)
    return {"weight": weight[rows], "logits": hidden.new_empty(len(hidden), len(rows))}


def bare_product(hidden: Tensor, weight: Tensor, target: Tensor, logits: Tensor) -> Tensor:
    return torch.mm(hidden, weight.T, out=logits)


linear_logp = Suite(
    "linear_logp",
    dims=["N", "H", "V"],
    shapes=[(4096, 2048, 32768), (4096, 2048, 50257), (4096, 2048, 131072), (8192, 4096, 151936)],
    cpu_shapes=[(512, 256, 8192), (512, 256, 16411), (1024, 512, 16384)],
    case=make_case,
    reference=reference_logp,
    outputs=["logp"],
    floor=Variant("one bare product (G)", bare_product, prepare=pad_vocabulary),
    variants=[
        Variant("arcweld", arcweld.linear_logp),
        Variant("eager", eager, peer=True),
        Variant("compile", eager, compile=True, peer=True),
        Variant("torch-chunked", torch_chunked, peer=True, requires="torch.nn.functional:linear_cross_entropy"),
        Variant("liger", liger, peer=True, requires="liger_kernel.transformers.functional", devices=["cuda"]),
        cut_cross_entropy("cce", filter_eps="auto"),
        cut_cross_entropy("cce-exact", filter_eps=None),
    ],
)
