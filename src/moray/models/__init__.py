"""Model families, their checkpoints, and the decoder that they share."""
