"""The ops of a linear-attention layer, over whole sequences."""
