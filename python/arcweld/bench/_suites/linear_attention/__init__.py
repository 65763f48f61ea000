"""The ops of a linear-attention layer, over whole sequences."""

from arcweld.bench._suites.linear_attention.conv import causal_conv1d
from arcweld.bench._suites.linear_attention.delta_rule import gdn_chunked

__all__ = ["causal_conv1d", "gdn_chunked"]
