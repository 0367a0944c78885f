import pytest

from tests.page.conftest import browser, tab  # noqa: F401
from tests.playground.fleet import playground


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A playground for the tests of one file, which must not change it."""
    with playground(tmp_path_factory.mktemp("playground")) as started:
        yield started
