"""Declare a benchmark suite, to be run by `arcweld bench path/to/file.py`."""

from arcweld.bench._suite import Case, Suite, Variant, Work

__all__ = ["Case", "Suite", "Variant", "Work"]
