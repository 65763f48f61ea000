import math

import torch
from torch import Tensor


def linear_logp(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """`arcweld.linear_logp` through whole logits, which are rounded to the inputs' dtype and then widened."""
    ignored = target == ignore_index
    logits = hidden.masked_fill(ignored.unsqueeze(-1), 0) @ weight.T
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if bias is not None:
        logits = logits + bias
    if logit_scale != 1:
        logits = logits * logit_scale
    if softcap is not None:
        logits = (softcap * torch.tanh(logits / softcap)).masked_fill(logits == -math.inf, -math.inf)
    if temperature != 1:
        logits = logits / temperature
    index = target.masked_fill(ignored, 0).long().unsqueeze(-1)
    return logits.log_softmax(-1).gather(-1, index).squeeze(-1).masked_fill(ignored, 0)
