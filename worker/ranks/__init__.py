"""Tensor parallelism: one worker as several processes, each with a part of the model.

Rank 0 is the worker's own process. It schedules, caches and samples. The other ranks, its
followers, are its children, and repeat on their own parts whatever it does to its own.
"""
