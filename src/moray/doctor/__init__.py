"""What a node must offer the back ends, and the fix where it does not."""
