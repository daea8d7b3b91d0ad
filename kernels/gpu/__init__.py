"""Triton kernels."""

import warmfleet.compat  # noqa: F401  (old names keep importing)
