"""The dense layers."""

from arcweld.bench._suites.dense.blocks import attention_inputs, mlp
from arcweld.bench._suites.dense.fp8 import linear_fp8
from arcweld.bench._suites.dense.products import linear, linear_few_rows, linear_frozen, linear_lora

__all__ = ["attention_inputs", "linear", "linear_few_rows", "linear_fp8", "linear_frozen", "linear_lora", "mlp"]
