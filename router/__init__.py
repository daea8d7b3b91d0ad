"""The HTTP dialects, the routing rule, the index mirror and the ledger."""

import warmfleet.compat  # noqa: F401  (old names keep importing)
