"""Block accounting: the pool, the prefix tree, the tiers and eviction."""
