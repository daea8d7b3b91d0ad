"""One engine: the block cache, the scheduler, the models and the sampler."""

import warmfleet.compat  # noqa: F401  (old names keep importing)
