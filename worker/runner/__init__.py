"""Turns steps into tensors, and logits into tokens."""
