import pytest

pytest.register_assert_rewrite("tests.support")

from lease_reaper.engine import clock  # noqa: E402
from tests.support.local_ray import ray_cluster  # noqa: E402
from tests.support.model import World  # noqa: E402


@pytest.fixture(autouse=True)
def _same_virtual_date(request, monkeypatch):
    """Virtual times must round alike in every run, whenever the machine was booted."""
    if request.node.get_closest_marker("looptime"):
        monkeypatch.setattr(clock, "_EPOCH", 1_800_000_000.0)


@pytest.fixture
def ray():
    with ray_cluster() as scenario:
        yield scenario


@pytest.fixture
async def world():
    world = World()
    yield world
    await world.close()


@pytest.fixture
async def node(world):
    """An exposed node of the model."""
    return world.add_node()
