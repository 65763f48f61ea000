"""The layer ops: norms, activations, rotary embeddings and pointwise ops."""
