import io
import os
import threading


class Trickle(io.RawIOBase):
    """A pipe that delivers a few bytes at a time."""

    def __init__(self, contents, size):
        self.contents, self.size = io.BytesIO(contents), size

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.contents.readinto(memoryview(buffer)[: self.size])


def piped(path, contents):
    """A named pipe that gives `contents` once, and is empty for whoever opens it again."""
    os.mkfifo(path)

    def write():
        with open(path, "wb") as pipe:
            path.unlink()
            path.touch()
            pipe.write(contents)

    threading.Thread(target=write, daemon=True).start()
    return path
