"""One engine: the block cache, the scheduler, the models and the sampler."""
