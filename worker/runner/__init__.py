"""Turns a step into tensors, runs the model on them, and moves blocks between tiers."""
