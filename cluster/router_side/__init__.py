"""What a router's process runs, to keep requests going on the workers."""
