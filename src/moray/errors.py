"""The exception for faults that the user can put right."""


class MorayError(Exception):
    """Its message is complete by itself; the command line prints it without a traceback."""
