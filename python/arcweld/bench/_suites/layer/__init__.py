"""The layer ops."""

from arcweld.bench._suites.layer.rotary import rotary

__all__ = ["rotary"]
