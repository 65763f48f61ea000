"""Distillation from the hidden states of a student and of a teacher that is as wide."""

from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import arcweld
from arcweld import reference
from arcweld.bench import Case, Suite, Variant, Work
from arcweld.bench._chunks import chunked_if_float64
from arcweld.bench._peers import chunk_mem_const, compiled_peers, liger_peer
from arcweld.bench._suites import head

# Liger and TRL name every divergence by JSD's beta.
BETAS = {"forward_kl": 0.0, "jsd": 0.5, "reverse_kl": 1.0}
# How much of the teacher's hidden states is its own. The rest is the student's, as it would be in training.
TEACHER_NOISE = 0.3


def make_case(tokens: int, width: int, vocab: int, *, dtype: torch.dtype, device: torch.device, reduction: str) -> Case:
    student = head.make_case(tokens, width, vocab, dtype=dtype, device=device).inputs
    hidden, weight = student["hidden"], student["weight"]
    teacher_hidden = hidden.detach() + TEACHER_NOISE * torch.randn_like(hidden)
    upstream = torch.randn(tokens, device=device) if reduction == "none" else torch.ones((), device=device)
    side, product = hidden.nbytes + weight.nbytes, 2 * tokens * width * vocab
    return Case(
        inputs={
            "hidden": hidden,
            "weight": weight,
            "teacher_hidden": teacher_hidden,
            "teacher_weight": weight.detach().clone(),
        },
        upstream=upstream,
        forward=Work(read=2 * side, written=upstream.nbytes, flops=2 * product),
        forward_backward=Work(read=2 * side, written=side, flops=4 * product),
        max_abs_error={"loss": 2e-4},
    )


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.mean()


def plain(hidden: Tensor, teacher_hidden: Tensor, *, kind: str, reduction: str, **weights: Any) -> Tensor:
    def for_each_token(**rows: Any) -> Tensor:
        return reference.linear_distill_loss(**rows, **weights, kind=kind, reduction="none").loss

    logits = 2 * len(weights["weight"])
    return reduced(chunked_if_float64(for_each_token, logits, hidden=hidden, teacher_hidden=teacher_hidden), reduction)


def ours(**arguments: Any) -> Tensor:
    return arcweld.linear_distill_loss(**arguments).loss


def eager(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, *, kind: str, reduction: str
) -> Tensor:
    """Without the reference's care for banned tokens."""
    log_p = (hidden @ weight.T).float().log_softmax(-1)
    log_q = (teacher_hidden @ teacher_weight.T).float().log_softmax(-1)

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b)).sum(-1)

    if kind != "jsd":
        return reduced(kl(log_q, log_p) if kind == "forward_kl" else kl(log_p, log_q), reduction)
    log_m = ((log_p.exp() + log_q.exp()) / 2).log()
    return reduced((kl(log_p, log_m) + kl(log_q, log_m)) / 2, reduction)


def liger(hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, *, kind: str) -> Any:
    from liger_kernel.transformers.functional import liger_fused_linear_jsd

    return liger_fused_linear_jsd(hidden, weight, teacher_hidden, teacher_weight, jsd_beta=BETAS[kind])


def tuned_liger(hidden: Tensor, weight: Tensor, **others: Any) -> Any:
    """It has no argument for larger chunks, and takes them only on Blackwell. So it is told that it runs there."""
    from liger_kernel.ops import fused_linear_jsd

    bound = chunk_mem_const(len(hidden), weight)
    with mock.patch.multiple(fused_linear_jsd, _max_capability=lambda _: 100, _CHUNK_MEM_CONST_B200=bound):
        return liger(hidden, weight, **others)


def trl(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, *, kind: str, reduction: str
) -> Tensor:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    function: Any = ChunkedDivergenceFunction
    return reduced(
        function.apply(hidden, weight, None, teacher_hidden, teacher_weight, None, BETAS[kind])[0], reduction
    )


def pad_vocabulary(hidden: Tensor, weight: Tensor, **_teacher: Tensor) -> dict[str, Tensor]:
    return head.pad_vocabulary(hidden, weight, hidden)


def bare_product(hidden: Tensor, weight: Tensor, logits: Tensor, **_teacher: Tensor) -> Tensor:
    return torch.mm(hidden, weight.T, out=logits)


def make_suite(name: str, kind: str, reduction: str = "mean") -> Suite:
    options: dict[str, Any] = {"kind": kind, "reduction": reduction}
    ligers = [
        liger_peer("liger", partial(liger, kind=kind)),
        liger_peer("liger-tuned", partial(tuned_liger, kind=kind)),
    ]
    return Suite(
        name,
        dims=head.linear_logp.dims,
        shapes=[*head.linear_logp.shapes, (4096, 2048, 151936), *head.STEP_SHAPES],
        cpu_shapes=head.linear_logp.cpu_shapes,
        case=partial(make_case, reduction=reduction),
        reference=partial(plain, **options),
        outputs=["loss"],
        floor=Variant("one bare product (G)", bare_product, prepare=pad_vocabulary),
        variants=[
            Variant("arcweld", partial(ours, **options)),
            Variant("arcweld-recompute", partial(ours, **options, recompute=True)),
            *compiled_peers(partial(eager, **options)),
            Variant("trl", partial(trl, **options), peer=True, requires="trl.kernels.chunked_divergence"),
            *(ligers if reduction == "mean" else []),
        ],
    )


linear_distill_forward_kl = make_suite("linear_distill_forward_kl", "forward_kl")
linear_distill_reverse_kl = make_suite("linear_distill_reverse_kl", "reverse_kl")
linear_distill_jsd = make_suite("linear_distill_jsd", "jsd")
linear_distill_tokens = make_suite("linear_distill_tokens", "forward_kl", "none")
