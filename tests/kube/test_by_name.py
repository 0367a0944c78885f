"""What a command by name says before it reaches Ray. The pod tier has the rest."""

import asyncio
import contextlib
from urllib.parse import urlsplit

import aiohttp
import pytest

from lease_reaper.kube.api import ApiError
from lease_reaper.kube.hosts import PodHosts
from lease_reaper.kube.port_forward import Tunnel
from lease_reaper.model.errors import ReadError
from lease_reaper.raycluster.address import Address
from lease_reaper.raycluster.client import RayClient, Target
from lease_reaper.raycluster.credentials import Credentials
from tests.kube.site import cluster_spec
from tests.pods.laptop import RULES, log_in
from tests.support import kuberay, product
from tests.support.kuberay import cached_pod


def refusal(*arguments):
    done = product.run(*arguments)
    # On a slow machine, `gpus` has shown its progress first.
    said = done.stderr.replace("Connecting to the GCS.\n", "")
    assert (done.returncode, done.stdout, said.count("\n")) == (2, "", 1), done.stderr
    return said


def test_a_wrong_name_or_a_suspended_cluster_gets_one_line(site):
    here = ("--kubeconfig", site.plane.kubeconfig, "-n", site.namespace)
    site.create("RayCluster", "asleep", cluster_spec(suspend=True))
    site.create("RayService", "new", {"rayClusterConfig": cluster_spec()})
    job = site.create("RayJob", "nightly", {"rayClusterSpec": cluster_spec()})
    site.create("RayCluster", "nightly-x", cluster_spec(), owner=job)
    assert f"no rayservice/caht in the namespace {site.namespace}" in refusal(
        "scan", "rayservice/caht", *here
    )
    assert "raycluster/asleep is suspended" in refusal("watch", "RayClusters.ray.io/asleep", *here)
    assert "rayservice/new has no RayCluster" in refusal("gpus", "rayservice/new", *here)
    assert "no running head pod" in refusal("gpus", "rayjob/nightly", *here)
    assert "There is no raycluster/chat" in refusal("scan", "chat", *here)


@pytest.mark.parametrize("missing", range(len(RULES)), ids=[x["resources"][0] for x in RULES])
def test_a_missing_permission_gets_one_line_that_names_it(site, missing):
    cluster = site.create("RayCluster", "ray", cluster_spec())
    site.secret("ray", auth_token="secret")
    site.pod(cluster, "head", "127.0.0.9", kuberay.token_from("ray"))
    kubeconfig = log_in(site.plane, site.namespace, "me", RULES[:missing] + RULES[missing + 1 :])
    said = refusal("scan", "raycluster/ray", "--kubeconfig", kubeconfig)
    assert RULES[missing]["resources"][0] in said


async def test_the_tunnel_takes_only_its_password_and_reaches_only_the_clusters_pods(monkeypatch):
    class Api:
        @contextlib.asynccontextmanager
        async def forward(self, *place):
            asked.append(place)
            raise ApiError(500, "It failed.")
            yield

    async def status(url, proxy):
        async with aiohttp.ClientSession(proxy=proxy) as http:
            with contextlib.suppress(aiohttp.ServerDisconnectedError):
                return (await asyncio.wait_for(http.post(url), 60)).status

    monkeypatch.setenv("no_grpc_proxy", "")
    asked, hosts = [], PodHosts()
    hosts.update([cached_pod("head", "127.0.0.9")])
    async with Tunnel(Api(), hosts).serve() as proxy:
        assert (
            await status("http://127.0.0.9:81/", f"http://127.0.0.1:{urlsplit(proxy).port}") == 403
        )
        assert await status("http://127.0.0.8:81/", proxy) == 403
        assert asked == []
        assert await status("http://127.0.0.9:81/", proxy) is None
    assert asked == [("team", "head", 81)]


async def test_a_gcs_that_is_down_behind_the_tunnel_is_not_blamed_only_on_tls(monkeypatch):
    class Stream:
        """The kubelet accepts the forward, and ends it once the pod has refused."""

        async def send_bytes(self, _):
            sent.set()

        async def __aiter__(self):
            await sent.wait()
            yield aiohttp.WSMessage(aiohttp.WSMsgType.CLOSE, None, None)

    class Api:
        def forward(self, *_):
            return contextlib.nullcontext(Stream())

    monkeypatch.setenv("no_grpc_proxy", "")
    sent, hosts = asyncio.Event(), PodHosts()
    hosts.update([cached_pod("head", "127.0.0.9")])
    async with Tunnel(Api(), hosts).serve() as proxy:
        with pytest.raises(ReadError, match="Port forwarding does that if nothing listens there"):
            async with RayClient(Target(Address("127.0.0.9", 81), Credentials(), 60, proxy=proxy)):
                pass
