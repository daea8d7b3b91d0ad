"""The ledger, and the metrics and advice that are read from it."""
