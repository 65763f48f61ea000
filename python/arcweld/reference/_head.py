"""The head, through its whole logits."""

from torch import Tensor

from arcweld._softmax.tokens import TokenStats
from arcweld.reference._loss.logits import cross_entropy, token_stats, widen


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, ignored: Tensor) -> Tensor:
    """The product is rounded to the inputs' dtype, and then widened."""
    logits = widen(hidden.masked_fill(ignored.unsqueeze(-1), 0) @ weight.T)
    return logits if bias is None else logits + bias.to(logits.dtype)


def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    recompute: bool | None = True,
    entropy: bool = True,
    argmax: bool = False,
) -> TokenStats:
    """`arcweld.linear_token_stats` through whole logits, whatever `recompute` is."""
    return token_stats(
        _logits(hidden, weight, bias, target == ignore_index),
        target,
        temperature=temperature,
        logit_scale=logit_scale,
        softcap=softcap,
        ignore_index=ignore_index,
        entropy=entropy,
        argmax=argmax,
    )


def linear_logp(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    recompute: bool | None = True,
) -> Tensor:
    """`arcweld.linear_logp` through whole logits, whatever `recompute` is."""
    return token_stats(
        _logits(hidden, weight, bias, target == ignore_index),
        target,
        temperature=temperature,
        logit_scale=logit_scale,
        softcap=softcap,
        ignore_index=ignore_index,
        entropy=False,
    ).logp


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    recompute: bool | None = None,
) -> Tensor:
    """`arcweld.linear_cross_entropy` through whole logits, whatever `recompute` is."""
    return cross_entropy(
        _logits(hidden, weight, bias, target == ignore_index),
        target,
        reduction=reduction,
        divisor=divisor,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        class_weight=class_weight,
        logit_scale=logit_scale,
        softcap=softcap,
        ignore_index=ignore_index,
    )
