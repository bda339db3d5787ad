"""Number formats, and their quantisers in plain torch."""
