"""How each model writes its reasoning and its tool calls."""
