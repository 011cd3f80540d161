import pytest


@pytest.fixture
def save(tmp_path):
    def save(contents, name="text"):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return tmp_path / name

    return save
