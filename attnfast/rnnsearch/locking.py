"""One writer at a time in a model folder."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from attnfast.support.errors import InputError, argument, notify

LOCK = ".attnfast-lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, or raise at once. The system releases it if the process dies.

    The lock is on a file because NFS keeps a lock on a directory to one machine.
    """
    path = folder / LOCK
    while True:
        with open(path, "ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another run is training into {folder}: wait for it or stop it, or choose "
                    f"another {argument('out')}"
                ) from None
            except OSError as error:
                notify(f"{folder} cannot be locked ({error.strerror}): start no other run on it")
            if not _is_at(file.fileno(), path):
                continue  # the last holder removed the file as we opened it
            try:
                yield
            finally:
                if _is_at(file.fileno(), path):
                    path.unlink()
            return


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
