"""Checks the GPU path against the reference, then holds its speed against the hardware."""
