"""Text to tokens and back. It knows no protocol."""
