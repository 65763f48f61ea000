"""The usual eager call on the fused tier, as one autograd node that calls the kernels itself.

With few tokens the host bounds a step, and the declared ops spend much of its time on bookkeeping. These functions
launch the same kernels, and return None for any call that is left to those ops.
"""

from arcweld._dense.direct.attention import direct_attention_inputs
from arcweld._dense.direct.linear import direct_linear
from arcweld._dense.direct.mlp import direct_mlp

__all__ = ["direct_attention_inputs", "direct_linear", "direct_mlp"]
