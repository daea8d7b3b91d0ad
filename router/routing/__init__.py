"""Chooses a worker for each prompt, from an index of their caches and their loads."""
