"""What mixers and MLPs are made of."""
