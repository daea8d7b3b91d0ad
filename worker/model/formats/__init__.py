"""Quantised checkpoints: what their configs declare, and how their tensors are read."""
