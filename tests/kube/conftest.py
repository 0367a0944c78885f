import pytest

from lease_reaper.kube.api import Api
from tests.kube.site import Site, control_plane


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kube")) as started:
        yield started


@pytest.fixture
def site(plane, tmp_path):
    return Site(plane, tmp_path)


@pytest.fixture
async def api(plane, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    async with Api() as client:
        yield client
