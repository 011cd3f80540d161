import pytest

from tests.exported.common import Case
from tests.exported.models import LocationSensitive


@pytest.fixture(scope="package")
def model():
    return LocationSensitive()


@pytest.fixture(scope="package")
def case(model, tmp_path_factory):
    """One export with an encoder, a memory and outputs, for the tests that only read it."""
    return Case.of(tmp_path_factory.mktemp("exported") / "decoder.safetensors", model)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "decoder.safetensors"
