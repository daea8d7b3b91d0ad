"""What drafts gain and cost through HTTP, on answers that end by themselves."""
