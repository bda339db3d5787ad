"""Which tokens run in the next step, and which pages hold them."""
