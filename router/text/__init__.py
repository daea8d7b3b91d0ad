"""Text to tokens, and tokens back to text, reasoning and tool calls."""
