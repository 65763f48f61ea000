"""Distillation from the hidden states of a student and its teacher."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils import _pytree

from arcweld._arguments import BOOL, allows_tf32, require
from arcweld._head.chunks import CHUNK_SCHEMA, UNIT_ALLOCATORS, UNIT_SCHEMA
from arcweld._head.keeping import KEPT_ALLOCATORS, KEPT_SCHEMA, keeping_arguments
from arcweld._head.operands import head_operands, sharding_arguments
from arcweld._head.ops import GRADIENTS_SCHEMA, Passes
from arcweld._library import CONSTANTS, Args, Op
from arcweld._softmax.collectives import run_over_shards
from arcweld._softmax.reduction import REDUCTION_SCHEMA, allocate_loss, mask_argument, reduction_arguments
from arcweld._softmax.shard import SHARD_SCHEMA, VocabShard
from arcweld._softmax.tokens import per_token


@dataclass(frozen=True, kw_only=True, eq=False)
class DistillLoss:
    """The results of `linear_distill_loss`, in float32.

    Attributes:
        loss: Reduced as asked.
        entropy: The student's, in nats, for each token whatever the reduction is, and 0 for a masked one. None unless
            it was asked for.
    """

    loss: Tensor
    entropy: Tensor | None = None


# So that wrappers such as FSDP find the tensors in a module's result.
_pytree.register_dataclass(DistillLoss)


def linear_distill_loss(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    *,
    kind: str = "forward_kl",
    beta: float = 0.5,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    teacher_temperature: float | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    entropy: bool = False,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
    recompute: bool | None = None,
    shard: VocabShard | None = None,
) -> DistillLoss:
    """How far a student's distribution p is from its teacher's q, where each is a linear head's as in `linear_logp`.

    Both results are differentiable in `hidden`, `weight` and `bias`. The teacher gets no gradient.

    Args:
        hidden: `[..., H]`, in bfloat16, float16 or float32.
        weight: `[V, H]`, in the same dtype. Autocast casts both, and the teacher's too.
        teacher_hidden: `[..., Ht]`: the same tokens, in a width and a dtype of its own.
        teacher_weight: `[V, Ht]`, in that dtype.
        bias: `[V]`, in any float dtype. `-inf` bans a token.
        teacher_bias: Likewise.
        kind: "forward_kl", "reverse_kl", "cross_entropy" or "jsd", as in `distill_loss`.
        beta: In `(0, 1)`: the teacher's share of the mixture in "jsd".
        mask: `[...]`, in any dtype. A token where it is 0 gives 0 and no gradient, and costs no product work.
        temperature: Positive.
        teacher_temperature: Positive. It is needed unless `temperature` is 1, and then it defaults to 1.
        logit_scale: Positive. The student's alone.
        softcap: Positive, or None for no cap. The student's alone.
        teacher_logit_scale: Positive.
        teacher_softcap: Positive, or None for no cap.
        entropy: Whether to give the student's entropy.
        reduction: As in `linear_cross_entropy`.
        divisor: As in `linear_cross_entropy`.
        recompute: As in `linear_logp`, for the logits of both heads.
        shard: Says that both weights and biases are this rank's rows of a vocabulary that several ranks share.
    """
    op = "linear_distill_loss"
    require(op, BOOL, entropy=entropy)
    student = head_operands(op, hidden, weight, bias, shard)
    teacher = head_operands(op, teacher_hidden, teacher_weight, teacher_bias, shard, "teacher_")
    sharding, vocab = sharding_arguments(op, student["weight"], shard)
    upstream = "token" if reduction == "none" else "scalar"
    teacher_hidden = teacher["teacher_hidden"]
    # As `LinearDistillState::kept` asks.
    jsd_may_round = teacher_hidden.dtype == torch.bfloat16 and bias is None and teacher_bias is None
    keeps_float32 = student["hidden"].dtype != torch.bfloat16 or (kind == "jsd" and not jsd_may_round)
    keeping = keeping_arguments(
        op,
        recompute,
        **student,
        vocab=vocab,
        upstream=upstream,
        teacher_hidden=teacher_hidden,
        keeps_float32=keeps_float32,
    )
    results = _distill_op(
        **student,
        **teacher,
        mask=mask_argument(op, mask),
        kind=kind,
        beta=beta,
        temperature=temperature,
        teacher_temperature=teacher_temperature,
        logit_scale=logit_scale,
        softcap=softcap,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_softcap,
        **reduction_arguments(op, reduction, divisor),
        allow_tf32=allows_tf32(),
        **sharding,
        **keeping | {"foresees": False},  # Two softmaxes' logits can't be kept as their own gradient.
        keeps_float32=keeps_float32,
        wants_entropy=entropy,
    )
    return DistillLoss(loss=results["loss"], entropy=results["entropy"])


class _DistillPasses(Passes):
    token_inputs = ("hidden", "teacher_hidden", "mask")

    def run_forward(self, args: Args) -> None:
        run_over_shards(self.name, args, args["hidden"], gathers=2 if args["kind"] == "jsd" else 1)

    def find_live(self, args: Args) -> Tensor:
        hidden: Tensor = args["hidden"]
        return hidden.new_ones(hidden.shape[:-1], dtype=torch.bool) if args["mask"] is None else args["mask"] != 0


_ARGUMENTS = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor teacher_hidden, Tensor teacher_weight, Tensor? teacher_bias,"
    " Tensor? mask, str kind, Scalar beta, Scalar temperature, Scalar? teacher_temperature, Scalar logit_scale,"
    " Scalar? softcap, Scalar teacher_logit_scale, Scalar? teacher_softcap,"
    f" {REDUCTION_SCHEMA}, {SHARD_SCHEMA}, bool sums_hidden_grad, bool foresees, bool allow_tf32"
)
_STATE = f"Tensor saved, {KEPT_SCHEMA}, {UNIT_SCHEMA}"
_passes = _DistillPasses("linear_distill_loss", ("loss", "entropy"))
_distill_op = Op(
    f"linear_distill_loss({_ARGUMENTS}, bool keeps, bool keeps_float32, {CHUNK_SCHEMA}, bool wants_entropy)"
    f" -> (Tensor loss, Tensor? entropy, {_STATE})",
    results={
        "loss": lambda args: allocate_loss(args, args["hidden"], args["hidden"].shape[:-1]),
        "entropy": per_token("hidden"),
        "saved": per_token("hidden", CONSTANTS["LinearDistillState::kSavedFloats"]),
        **KEPT_ALLOCATORS,
        **UNIT_ALLOCATORS,
    },
    run=_passes.forward,
    backward=Op(
        f"linear_distill_loss_backward({_ARGUMENTS}, {_STATE}, Tensor? grad_loss, Tensor? grad_entropy,"
        f" {GRADIENTS_SCHEMA}",
        run=_passes.backward,
    ),
)
