import pytest

from tests.support.model import World


@pytest.fixture
async def world():
    world = World()
    yield world
    await world.close()


@pytest.fixture
async def node(world):
    """An exposed node."""
    return world.add_node()
