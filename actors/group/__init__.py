"""The parts of an expert group, which run in the controller."""
