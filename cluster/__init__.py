"""All that is distributed: Serve deployments, links, Redis and the command line."""
