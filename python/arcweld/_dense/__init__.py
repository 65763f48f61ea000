"""Dense layers, with their adapters, activations, norms and rotation inside the products."""
