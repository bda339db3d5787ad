"""The limits on an HTTP request. frontend/limits.py has those that hold for `moray.LLM` too."""

PROMPTS = 2048
CHOICES = 128
"""The largest `n`."""
SEQUENCES = 4096
"""Prompts times `n`."""
PROMPT_LOGPROBS = 2**22
"""Logprobs reported for the prompts of one request."""
