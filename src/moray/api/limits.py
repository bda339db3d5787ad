"""The fixed limits on a request. Those that an operator can change are in ServeConfig."""

JSON_DEPTH = 64
PROMPTS = 2048
CHOICES = 128
"""The largest `n`."""
SEQUENCES = 4096
"""Prompts times `n`."""
STOP_STRINGS = 64
STOP_LENGTH = 1024
STOP_IDS = 256
BIASED_TOKENS = 1024
PROMPT_LOGPROBS = 2**22
"""Logprobs reported for the prompts of one request."""
MESSAGES = 16384
TOOLS = 512
GRAMMAR_BYTES = 2**19
"""Of a schema, a regex, the choices, or the schemas of all the tools that the output is held to."""
