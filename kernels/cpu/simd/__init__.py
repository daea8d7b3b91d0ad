"""All that is written in LLVM instructions. The rest of the CPU back end is plain Numba."""
