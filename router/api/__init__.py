"""The HTTP routes, and the one kind of query that every dialect becomes."""
