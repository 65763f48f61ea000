"""Fused kernels for training and serving language models."""
