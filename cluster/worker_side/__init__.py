"""What a worker's process runs around its engine."""
