import pytest

from tests.support.programs import fake_world


@pytest.fixture
def world():
    """Rank 0 of a fake process group of four, which traces and compiles but moves no data."""
    with fake_world(4):
        yield
