"""DeepSeek-V4's attention, around the kernels of `sparse`: a window of tokens, and compressed entries before it."""
