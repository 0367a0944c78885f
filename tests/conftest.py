import pytest

pytest.register_assert_rewrite("tests.support")

from lease_reaper.runtime import clock  # noqa: E402
from tests.support.local_ray import ray_cluster  # noqa: E402
from tests.support.model import World  # noqa: E402

# The tests that start Ray. The long ones come early, so that two pytest workers finish together.
# The pod tier is the longest of all, but its images are built while the first tests run.
WITH_RAY = (
    "tests/real_ray/test_cut_links.py",
    "tests/real_ray/test_lookalikes.py",
    "tests/real_ray/test_balance.py",
    "tests/real_ray/test_demo.py",
    "tests/real_ray/test_clients.py",
    "tests/pods/",
    "tests/real_ray/test_gpus.py",
    "tests/real_ray/test_leak.py",
    "tests/monitoring/test_dashboard.py",
    "tests/kube/test_reaping.py",
    "tests/sidecar/test_real_ray.py",
    "tests/real_ray/",
    "tests/playground/",
)


# This hook adds a marker, so it must run before pytest selects tests by marker.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def place(item):
        places = (n for n, path in enumerate(WITH_RAY) if item.nodeid.startswith(path))
        return next(places, len(WITH_RAY))

    items.sort(key=place)
    for item in items:
        if item.nodeid.startswith(WITH_RAY) or "ray" in item.fixturenames:
            item.add_marker("ray")


@pytest.fixture(autouse=True)
def _same_virtual_date(request, monkeypatch):
    """Fix the virtual date, so that times round alike whenever the machine was booted."""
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
    """An exposed node of the model: it is older than the head, and so has outlived a GCS."""
    return world.add_node()
