"""Runs a trace through the real router and scheduler on a virtual clock."""
