import pytest

from tests.playground.fleet import playground


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A playground for the tests of one file, which must not change it."""
    with playground(tmp_path_factory.mktemp("playground")) as started:
        yield started
