"""Whole training steps of a transformers model."""
