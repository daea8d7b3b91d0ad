"""Turns logits into tokens: penalties, grammars, the draw and logprobs."""
