"""A simulated CUDA device, under which the product's CUDA branches run on CPU tensors.

docs/gpu-tests.md says how to use it, and what it does not model.
"""
