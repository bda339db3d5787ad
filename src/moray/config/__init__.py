"""The validated settings behind the flags, the config file, the Serve builder and `moray.LLM`."""
