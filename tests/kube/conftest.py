import pytest

from tests.kube.site import Site, control_plane


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kube")) as started:
        yield started


@pytest.fixture
def site(plane, tmp_path):
    return Site(plane, tmp_path)
