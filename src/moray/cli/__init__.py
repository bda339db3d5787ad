"""The `moray` command."""
