"""Kernels that numba compiles for the processor at hand."""

import warmfleet.compat  # noqa: F401  (old names keep importing)
