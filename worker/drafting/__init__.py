"""Guessing a sequence's next tokens with no draft model, and what it costs to check a guess."""
