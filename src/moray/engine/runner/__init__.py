"""The forward pass of one step: its inputs, its CUDA graphs and its micro-batches."""
