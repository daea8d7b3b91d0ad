"""Model configs, weights and the forward pass."""
