"""All that talks to Redis: the index and the ledger."""
