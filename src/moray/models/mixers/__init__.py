"""What a layer does across tokens: one file for each kind, with its sizes, tensors, cache and forward pass."""
