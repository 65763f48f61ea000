"""Mixture of experts."""

from arcweld.bench._suites.moe.experts import grouped_linear, grouped_linear_few_rows, moe_mlp
from arcweld.bench._suites.moe.routing import moe_combine, moe_dispatch, moe_plan

__all__ = ["grouped_linear", "grouped_linear_few_rows", "moe_combine", "moe_dispatch", "moe_mlp", "moe_plan"]
