"""The head of every trainer that scores tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import arcweld
from arcweld.integrations._hosts import stop_at_bad_labels
from arcweld.integrations._trl.operands import are_served, leave_to_trl, whole_heads

PARAMETERS = (
    "hidden, weight, bias, targets, temperature, chunk_size, final_logit_softcapping, logit_scale, outputs, "
    "support_ids, score_ids"
)
# The flag of `linear_token_stats` that each of TRL's outputs needs.
_FLAGS = {"entropy": "entropy", "log_sum_sq_probs": "collision", "mean_logits": "mean_logit", "is_top1": "argmax"}


@dataclass(frozen=True)
class LogProbFunction:
    """Stands in for TRL's autograd function, `original`.

    What a trainer logs must not decide where its log-probs come from: it logs more of a policy than of its reference.
    """

    original: Any
    recompute: bool | None

    @property
    def forward(self) -> Any:
        return self.original.forward

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        softcap: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
    ) -> Any:
        if unknown := sorted(set(outputs) - {"log_probs", *_FLAGS}):
            leave_to_trl(f"it asks for {', '.join(unknown)}")
        if unknown or not are_served(hidden):
            problem = hidden, weight, bias, targets, temperature, chunk_size, softcap, logit_scale
            return self.original.apply(*problem, outputs, support_ids, score_ids)

        options: dict[str, Any] = {flag: name in outputs for name, flag in _FLAGS.items()}
        options |= {"temperature": temperature, "logit_scale": logit_scale, "softcap": softcap, "ids": score_ids}
        if support_ids is not None:
            # TRL normalises over the target too, so that an empty support gives 0.
            options["support"] = torch.cat([support_ids, targets[:, None]], -1)
        with whole_heads((hidden, weight, bias)) as (weight, bias):
            stats = arcweld.linear_token_stats(hidden, weight, targets, bias, **options, recompute=self.recompute)
            stop_at_bad_labels(targets, len(weight), -100)

        is_top1 = None if stats.argmax is None else stats.argmax == targets
        scores = stats.ids_logp
        if scores is not None and support_ids is not None:
            # TRL gives an id outside the support some finite value, which a trainer then multiplies by 0.
            scores = scores.masked_fill(scores.isneginf(), 0)
        return stats.logp, stats.entropy, stats.collision, stats.mean_logit, is_top1, scores
