"""The commands that start no server: `status`, `bench` and `replay`."""
