"""What one request may ask for. Each limit lies above real use and is checked before the work."""

MAX_MEMORY_BYTES = 256 * 2**20  # For all of a router's requests together.
MAX_BODY_BYTES = 8 * 2**20
MAX_UPLOAD_S = 120
MAX_NESTING = 64
MAX_BRACKETS = 2**17  # Each "[" and "{" of a body, since parsing millions would stall the router.
MAX_IDS = 2**20  # In one list of token ids.
MAX_MESSAGES = 4096
MAX_PROMPTS = 256
MAX_N = 128
MAX_CHOICES = 1024  # Prompts times `n`.
MAX_ECHOED = 2**22  # Prompt tokens times `n` times (1 + `logprobs`).
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 256
MAX_STOP_TOKENS = 256
MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 20
MAX_SALT_CHARS = 1024
MAX_RETENTION_S = 24 * 3600
MAX_TIMEOUT_S = 24 * 3600
MAX_TOKENIZED = 2**18  # Tokens, for the routes that only convert or count them.
MAX_STORED_BYTES = 2**24  # The JSON of a stored response, and of all those that a request names.
