import pytest

from lease_reaper.raycluster.address import gcs_address
from lease_reaper.raycluster.client import RayClient, Target
from lease_reaper.raycluster.credentials import Credentials
from tests.recorded.replay import VERSIONS, Replay


@pytest.fixture(params=VERSIONS)
async def replay(request):
    async with Replay(request.param).serving() as replay:
        yield replay


@pytest.fixture
def facts(replay):
    """What Ray's own Python API said of the recorded cluster."""
    return replay.facts


@pytest.fixture
def workers(facts):
    return facts["workers"]


@pytest.fixture
async def client(facts):
    async with RayClient(Target(gcs_address(facts["gcs"]), Credentials(), timeout=60)) as client:
        yield client


@pytest.fixture
async def node(client):
    """The one worker node."""
    [node] = [node for node in await client.nodes() if not node.is_head]
    return node


@pytest.fixture
def row_of(client, workers):
    return lambda name: client.worker_row(workers[name]["worker_id"])
