"""Changing which experts a rank holds."""
