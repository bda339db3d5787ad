"""One rank's step loop."""
