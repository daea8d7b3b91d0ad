"""OpenAI's and Anthropic's formats. Each turns a body into a query, and events into a reply."""
