"""What happens before the first step: checks, the memory budget, the KV cache and the warm-up."""
