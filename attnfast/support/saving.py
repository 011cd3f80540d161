"""Write files so that nothing is ever left half written."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

FilePath = str | os.PathLike[str]


def write_files(folder: Path, files: Mapping[str, bytes], remove: tuple[str, ...] = ()) -> None:
    """Write all files in full under other names, then `remove` some, then rename in order.

    A crash or a full disk therefore leaves each file whole, in its old state or its new one.
    """
    drafts = {name: folder / f".{name}.partial" for name in files}
    try:
        for name, draft in drafts.items():
            with open(draft, "wb") as file:
                file.write(files[name])
                file.flush()
                os.fsync(file.fileno())
        for name in remove:
            (folder / name).unlink(missing_ok=True)
        for name, draft in drafts.items():
            os.replace(draft, folder / name)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder / name)) from None
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def write_file(path: FilePath, contents: bytes) -> None:
    path = Path(path)
    check_writable(path)
    if is_stream(path):
        descriptor = _descriptor(path)
        with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
            stream.write(contents)
    else:
        path = path.resolve()
        write_files(path.parent, {path.name: contents})


def check_writable(path: Path) -> None:
    """Create the file's folder, and raise now the error that writing it later would."""
    try:
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not is_stream(path):
            if not path.parent.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
            with contextlib.suppress(FileNotFoundError):
                path.stat()  # a loop of links
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device or an open file, to be written to and never replaced."""
    if not path.exists() or path.is_dir():
        return False
    return not path.is_file() or _descriptor(path) is not None


def _descriptor(path: Path) -> int | None:
    """The number of the open file that a name such as /dev/stdout or /dev/fd/3 stands for."""
    if path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    return _descriptor(path.parent / path.readlink()) if path.is_symlink() else None
