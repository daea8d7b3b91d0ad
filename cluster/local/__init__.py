"""`warmfleet serve`: a whole cluster on one machine."""
