"""The ops of a linear-attention layer."""
