"""The layer ops."""

from arcweld.bench._suites.layer.pointwise import add, copy, fill, gated_silu, gated_silu_merged, gelu
from arcweld.bench._suites.layer.rotary import rotary

__all__ = ["add", "copy", "fill", "gated_silu", "gated_silu_merged", "gelu", "rotary"]
