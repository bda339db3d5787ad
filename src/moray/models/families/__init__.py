"""One file for each model family: its config, and the names of its tensors."""
