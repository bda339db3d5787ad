"""The parts of a decoder layer, other than its experts."""
