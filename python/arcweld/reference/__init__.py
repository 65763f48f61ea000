"""Plain PyTorch versions of every op: the tests' oracle, the benchmark's baseline and the docs' formulas.

They compute in their inputs' dtype, so float64 inputs give the truth. No op falls back to them.
"""

from arcweld.reference._decode.gated_delta import gated_delta_rule, gdn_decode
from arcweld.reference._decode.nvfp4 import nvfp4_dequantize, nvfp4_quantize, silu_mul_nvfp4
from arcweld.reference._decode.topk import block_topk, block_topk_pages
from arcweld.reference._dense import attention_inputs, linear, mlp
from arcweld.reference._head import linear_cross_entropy, linear_logp, linear_token_stats
from arcweld.reference._head_distill import linear_distill_loss
from arcweld.reference._layer.norm import add_rms_norm, layer_norm, rms_norm
from arcweld.reference._layer.pointwise import activation, add, copy_, fill_, gated_activation
from arcweld.reference._layer.rotary import rotary, rotary_
from arcweld.reference._linear_attention import causal_conv1d, chunked_delta_rule, gdn_chunked
from arcweld.reference._loss.logits import cross_entropy, distill_loss, grpo_loss, token_stats, z_loss
from arcweld.reference._loss.policy import policy_loss
from arcweld.reference._moe.experts import grouped_linear, moe_mlp
from arcweld.reference._moe.routing import moe_combine, moe_dispatch, moe_plan

__all__ = [
    "activation",
    "add",
    "add_rms_norm",
    "attention_inputs",
    "block_topk",
    "block_topk_pages",
    "causal_conv1d",
    "chunked_delta_rule",
    "copy_",
    "cross_entropy",
    "distill_loss",
    "fill_",
    "gated_activation",
    "gated_delta_rule",
    "gdn_chunked",
    "gdn_decode",
    "grouped_linear",
    "grpo_loss",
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
    "nvfp4_dequantize",
    "nvfp4_quantize",
    "policy_loss",
    "rms_norm",
    "rotary",
    "rotary_",
    "silu_mul_nvfp4",
    "token_stats",
    "z_loss",
]
