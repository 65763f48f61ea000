"""The layer ops."""

from arcweld.bench._suites.layer.norm import add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from arcweld.bench._suites.layer.pointwise import add, copy, fill, gated_silu, gated_silu_merged, gelu
from arcweld.bench._suites.layer.rotary import rotary

__all__ = [
    "add",
    "add_rms_norm",
    "copy",
    "fill",
    "gated_rms_norm",
    "gated_silu",
    "gated_silu_merged",
    "gelu",
    "layer_norm",
    "rms_norm",
    "rotary",
]
