"""Recognise the note that a clone without Git LFS leaves in the place of a large file."""

import os

from attnfast.support.errors import InputError
from attnfast.support.saving import FilePath

_POINTER = b"version https://git-lfs.github.com/spec/"


def check_start(start: bytes, name: FilePath) -> None:
    """Refuse a file whose first bytes are those of a Git LFS pointer."""
    if start.startswith(_POINTER):
        raise InputError(
            f"{name} is a Git LFS pointer, not the file itself: install Git LFS, and run "
            "`git lfs pull` in its clone"
        ) from None


def check_file(path: FilePath) -> None:
    """Refuse a Git LFS pointer. Any other file, readable or not, passes."""
    if os.path.isfile(path) and os.access(path, os.R_OK):
        with open(path, "rb") as file:
            check_start(file.read(len(_POINTER)), path)
