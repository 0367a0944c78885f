import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.local_ray import ray_cluster  # noqa: E402
from tests.support.model import World  # noqa: E402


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
