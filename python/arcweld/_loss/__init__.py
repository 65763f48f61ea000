"""The losses on logits."""
