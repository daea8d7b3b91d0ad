"""Which sequences run in a step, and which wait."""
