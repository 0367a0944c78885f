import pytest

from tests.release.person import Person
from tests.scanner.test_advice import sized


@pytest.fixture
def person(world):
    return Person(world)


@pytest.fixture
def raylet(world):
    return sized(world.add_node(), GPU=1, CPU=4)
