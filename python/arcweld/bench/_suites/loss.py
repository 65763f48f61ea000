"""Losses on logits: the mean over the tokens, with an upstream gradient of 1."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import arcweld
from arcweld import reference
from arcweld.bench import Case, Suite, Variant, Work
from arcweld.bench._chunks import chunked_if_float64
from arcweld.bench._peers import gpu_peer, liger_peer, pytorch_peers
from arcweld.bench._suites.head import LOGIT_DEVIATION

CLIP = 0.2
KL_COEF = 0.04
SOFTCAP = 30.0


def draw_logits(tokens: int, vocab: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(tokens, vocab, dtype=dtype, device=device).normal_(std=LOGIT_DEVIATION)


def draw_target(logits: Tensor) -> Tensor:
    return torch.randint(logits.shape[-1], logits.shape[:-1], device=logits.device)


def one_pass_case(logits: Tensor, **others: Tensor) -> Case:
    """Both passes together need only read the inputs once, and write the gradient once."""
    read, upstream = sum(tensor.nbytes for tensor in (logits, *others.values())), torch.ones((), device=logits.device)
    return Case(
        inputs={"logits": logits.requires_grad_(), **others},
        upstream=upstream,
        forward=Work(read=read, written=upstream.nbytes),
        forward_backward=Work(read=read, written=upstream.nbytes + logits.nbytes),
        max_abs_error={"loss": 2e-4},
    )


def labelled_case(*shape: Any, **placement: Any) -> Case:
    logits = draw_logits(*shape, **placement)
    return one_pass_case(logits, target=draw_target(logits))


def teacher_case(*shape: Any, **placement: Any) -> Case:
    logits = draw_logits(*shape, **placement)
    return one_pass_case(logits, teacher=torch.randn_like(logits).add_(logits))


def grpo_case(tokens: int, vocab: int, **placement: Any) -> Case:
    """The old log-probs are near the new ones, as in training. Far ones would clip half of the gradients to 0."""
    sequences = math.gcd(tokens, 8)
    logits = draw_logits(tokens, vocab, **placement).view(sequences, -1, vocab)
    target = draw_target(logits)
    logp = torch.stack([eager_logp(*sequence) for sequence in zip(logits, target, strict=True)])
    return one_pass_case(
        logits,
        target=target,
        advantages=torch.randn_like(logp[:, :1]),
        old_logp=logp + 0.05 * torch.randn_like(logp),
        ref_logp=logp + 0.2 * torch.randn_like(logp),
    )


def eager_logp(logits: Tensor, target: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, target[..., None])[..., 0]


def eager_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), target)


def eager_distill(logits: Tensor, teacher: Tensor, kind: str) -> Tensor:
    if kind == "cross_entropy":
        return functional.cross_entropy(logits.float(), teacher.float().softmax(-1))
    log_p, log_q = logits.float().log_softmax(-1), teacher.float().log_softmax(-1)
    if kind == "jsd":
        log_m = torch.logaddexp(log_p, log_q) - math.log(2)
        return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(-1).mean() / 2
    approximation, source = (log_p, log_q) if kind == "forward_kl" else (log_q, log_p)
    return functional.kl_div(approximation, source, reduction="batchmean", log_target=True)


def eager_z_loss(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(-1).square().mean()


def eager_grpo(logits: Tensor, target: Tensor, advantages: Tensor, old_logp: Tensor, ref_logp: Tensor) -> Tensor:
    logp = eager_logp(logits, target)
    ratio, gap = (logp - old_logp).exp(), ref_logp - logp
    objective = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return (KL_COEF * (gap.exp() - gap - 1) - objective).mean()


def liger_cross_entropy(logits: Tensor, target: Tensor, softcap: float | None = None) -> Any:
    from liger_kernel.transformers import functional as liger

    return liger.liger_cross_entropy(logits, target, softcap=softcap, loss_dtype=torch.float32)


def liger_divergence(logits: Tensor, teacher: Tensor, kind: str) -> Any:
    """Liger's divergences start from log-probs. Its generalised JSD at beta = 1 is the reverse KL."""
    from liger_kernel.transformers import functional as liger

    log_p, log_q = (side.log_softmax(-1, dtype=torch.float32) for side in (logits, teacher))
    if kind == "forward_kl":
        return liger.liger_kl_div(log_p, log_q, reduction="batchmean", log_target=True)
    return liger.liger_jsd(log_p, log_q, beta=0.5 if kind == "jsd" else 1.0)


def liger_grpo(logits: Tensor, target: Tensor, advantages: Tensor, old_logp: Tensor, ref_logp: Tensor) -> Any:
    from liger_kernel.transformers.grpo_loss import triton_grpo_loss

    options = {"temperature": 1.0, "beta": KL_COEF, "eps_low": CLIP, "eps_high": CLIP, "loss_type": "bnpo"}
    return triton_grpo_loss(logits, old_logp, ref_logp, target, advantages[:, 0], reduce=True, **options)[0]


def quack_cross_entropy(logits: Tensor, target: Tensor, in_place: bool = False) -> Any:
    import quack

    # In place it returns the logits as their own gradient, which PyTorch refuses of a leaf.
    return quack.cross_entropy(logits.view_as(logits), target, inplace_backward=in_place)


def loss_of(grpo_loss: Callable[..., Any]) -> Callable[..., Any]:
    return lambda **arguments: grpo_loss(**arguments, eps_low=CLIP, eps_high=CLIP, kl_coef=KL_COEF).loss


def loss_suite(
    name: str,
    case: Callable[..., Case],
    *,
    ours: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    eager: Callable[..., Tensor],
    peers: Sequence[Variant] = (),
) -> Suite:
    def mean_of_rows(**inputs: Tensor) -> Tensor:
        return chunked_if_float64(partial(plain, reduction="none"), inputs["logits"][0].numel(), **inputs).mean()

    return Suite(
        name,
        dims=["N", "V"],
        shapes=[(4096, vocab) for vocab in (32768, 65536, 131072, 50257, 151936)],
        cpu_shapes=[(256, 32768), (256, 50257)],
        case=case,
        reference=mean_of_rows,
        outputs=["loss"],
        variants=[Variant("arcweld", ours), *pytorch_peers(eager), *peers],
    )


liger_variant = partial(liger_peer, "liger")


def distill_suite(kind: str) -> Suite:
    return loss_suite(
        f"distill_{kind}",
        teacher_case,
        ours=partial(arcweld.distill_loss, kind=kind),
        plain=partial(reference.distill_loss, kind=kind),
        eager=partial(eager_distill, kind=kind),
        peers=[] if kind == "cross_entropy" else [liger_variant(partial(liger_divergence, kind=kind))],
    )


cross_entropy = loss_suite(
    "cross_entropy",
    labelled_case,
    ours=arcweld.cross_entropy,
    plain=reference.cross_entropy,
    eager=eager_cross_entropy,
    peers=[
        liger_variant(liger_cross_entropy),
        gpu_peer("quack", quack_cross_entropy, requires="quack:cross_entropy"),
        gpu_peer("quack-tuned", partial(quack_cross_entropy, in_place=True), requires="quack:cross_entropy"),
    ],
)
cross_entropy_softcap = loss_suite(
    "cross_entropy_softcap",
    labelled_case,
    ours=partial(arcweld.cross_entropy, softcap=SOFTCAP),
    plain=partial(reference.cross_entropy, softcap=SOFTCAP),
    eager=lambda logits, target: eager_cross_entropy(SOFTCAP * (logits.float() / SOFTCAP).tanh(), target),
    peers=[liger_variant(partial(liger_cross_entropy, softcap=SOFTCAP))],
)
distill_cross_entropy = distill_suite("cross_entropy")
distill_forward_kl = distill_suite("forward_kl")
distill_reverse_kl = distill_suite("reverse_kl")
distill_jsd = distill_suite("jsd")
z_loss = loss_suite(
    "z_loss",
    lambda *shape, **placement: one_pass_case(draw_logits(*shape, **placement)),
    ours=arcweld.z_loss,
    plain=reference.z_loss,
    eager=eager_z_loss,
)
grpo_loss = loss_suite(
    "grpo_loss",
    grpo_case,
    ours=loss_of(arcweld.grpo_loss),
    plain=loss_of(reference.grpo_loss),
    eager=eager_grpo,
    peers=[
        # Liger expects one more position in each sequence, which it leaves out.
        liger_variant(
            liger_grpo,
            prepare=lambda logits, **_: {"logits": functional.pad(logits, (0, 0, 0, 1))},
            postprocess=lambda results: {name: x[:, :-1] if x.ndim else x for name, x in results.items()},
        )
    ],
)
