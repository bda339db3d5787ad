"""The sub-commands of `moray bench`."""
