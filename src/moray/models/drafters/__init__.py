"""The models that guess the next tokens for speculative decoding: one file each."""
