"""Fused kernels for training and serving language models."""

from arcweld import integrations, nn, reference
from arcweld._decode.nvfp4 import nvfp4_dequantize, nvfp4_quantize, nvfp4_scale_bytes, silu_mul_nvfp4
from arcweld._decode.topk import block_topk, block_topk_pages
from arcweld._dense.attention import attention_inputs
from arcweld._dense.layers import Linear, Lora, Norm
from arcweld._dense.linear import linear
from arcweld._dense.mlp import mlp
from arcweld._head.api import linear_cross_entropy, linear_logp, linear_token_stats
from arcweld._head.distill import DistillLoss, linear_distill_loss
from arcweld._info import BuildInfo, backend, build_info
from arcweld._layer.activation import Swiglu, activation, gated_activation
from arcweld._layer.norm import add_rms_norm, layer_norm, rms_norm
from arcweld._layer.pointwise import add, copy_, fill_
from arcweld._layer.rotary import rotary, rotary_
from arcweld._linear_attention.conv import causal_conv1d
from arcweld._linear_attention.delta_rule import chunked_delta_rule, gdn_chunked
from arcweld._linear_attention.gated_delta import gated_delta_rule, gdn_decode
from arcweld._linear_attention.sequences import Scan
from arcweld._loss.losses import cross_entropy, distill_loss, grpo_loss, z_loss
from arcweld._loss.policy import PolicyLoss, policy_loss
from arcweld._loss.stats import token_stats
from arcweld._modes import checked, force_portable
from arcweld._moe.experts import grouped_linear, moe_mlp
from arcweld._moe.plan import MoePlan, moe_plan
from arcweld._moe.routing import moe_combine, moe_dispatch
from arcweld._softmax.shard import VocabShard
from arcweld._softmax.tokens import TokenStats

__version__ = build_info().version
__all__ = [
    "BuildInfo",
    "DistillLoss",
    "Linear",
    "Lora",
    "MoePlan",
    "Norm",
    "PolicyLoss",
    "Scan",
    "Swiglu",
    "TokenStats",
    "VocabShard",
    "activation",
    "add",
    "add_rms_norm",
    "attention_inputs",
    "backend",
    "block_topk",
    "block_topk_pages",
    "build_info",
    "causal_conv1d",
    "checked",
    "chunked_delta_rule",
    "copy_",
    "cross_entropy",
    "distill_loss",
    "fill_",
    "force_portable",
    "gated_activation",
    "gated_delta_rule",
    "gdn_chunked",
    "gdn_decode",
    "grouped_linear",
    "grpo_loss",
    "integrations",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_distill_loss",
    "linear_logp",
    "linear_token_stats",
    "mlp",
    "moe_combine",
    "moe_dispatch",
    "moe_mlp",
    "moe_plan",
    "nn",
    "nvfp4_dequantize",
    "nvfp4_quantize",
    "nvfp4_scale_bytes",
    "policy_loss",
    "reference",
    "rms_norm",
    "rotary",
    "rotary_",
    "silu_mul_nvfp4",
    "token_stats",
    "z_loss",
]
