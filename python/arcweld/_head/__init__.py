"""The head: statistics and losses from hidden states, without the logits."""
