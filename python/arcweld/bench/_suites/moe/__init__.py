"""Mixture of experts."""

from arcweld.bench._suites.moe.routing import moe_combine, moe_dispatch, moe_plan

__all__ = ["moe_combine", "moe_dispatch", "moe_plan"]
