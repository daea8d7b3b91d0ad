"""The connections between routers and workers, which both sides use."""
