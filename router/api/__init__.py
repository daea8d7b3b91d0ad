"""The HTTP routes, and each dialect as a translation."""
