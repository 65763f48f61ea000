"""Arcweld's kernels inside other libraries, with one call. Each module imports its host only when it is called."""

from arcweld.integrations import transformers, trl, verl

__all__ = ["transformers", "trl", "verl"]
