"""All that is distributed: Serve deployments, links, Redis and the command line."""

import warmfleet.compat  # noqa: F401  (old names keep importing)
