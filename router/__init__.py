"""The HTTP dialects, the routing rule, the index mirror and the ledger."""
