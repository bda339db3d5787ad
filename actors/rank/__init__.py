"""The parts of a rank actor, which run in the rank's own process."""
