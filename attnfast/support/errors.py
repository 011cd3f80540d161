"""The error for what a user can put right."""


class InputError(ValueError):
    """A file or an option cannot be used. The message says why, and needs no traceback."""
