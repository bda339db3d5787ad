"""The OpenAI-compatible ingress and `moray.LLM`."""
