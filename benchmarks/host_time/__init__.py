"""The host's time for a GPU worker's step, measured with no GPU."""
