"""Arcweld's kernels inside other libraries, with one call. Each module imports its host only when it is called."""

__all__: list[str] = []
