"""A head's tensors, as every objective takes them."""

import math

import torch
from torch import Tensor

from arcweld._arguments import OPTIONAL_TENSOR, TENSOR, autocast_operand, require
from arcweld._library import Args
from arcweld._softmax.shard import VocabShard, local_tensor, shard_arguments


def head_operands(
    op: str, hidden: Tensor, weight: Tensor, bias: Tensor | None, shard: VocabShard | None, prefix: str = ""
) -> Args:
    """This rank's part of each, as autocast has it, under its name after `prefix`."""
    hidden_name, weight_name, bias_name = f"{prefix}hidden", f"{prefix}weight", f"{prefix}bias"
    require(op, TENSOR, **{hidden_name: hidden, weight_name: weight})
    require(op, OPTIONAL_TENSOR, **{bias_name: bias})
    weight = local_tensor(op, weight_name, weight, shard)
    if bias is not None:
        bias = local_tensor(op, bias_name, bias, shard)
        bias = bias.float() if bias.dtype == torch.float64 else bias
    return {hidden_name: autocast_operand(hidden), weight_name: autocast_operand(weight), bias_name: bias}


def sharding_arguments(op: str, weight: Tensor, shard: VocabShard | None) -> tuple[Args, int]:
    """Those of the shard, and the most rows that any rank's weight has."""
    arguments = shard_arguments(op, shard, "weight", weight, 0)
    arguments["sums_hidden_grad"] = shard is not None and shard.reduce_hidden_grad
    return arguments, shard._widest if shard is not None else math.prod(weight.shape[:1])
