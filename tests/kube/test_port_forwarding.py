"""Port forwarding through a real API server, with the kubeconfigs that laptops have.

A stand-in for the kubelet echoes what it is sent.
"""

import asyncio
import contextlib
import json
import ssl
from urllib.parse import urlsplit

import pytest
import trustme
from aiohttp import web

from lease_reaper.controller import handlers
from lease_reaper.demo.cluster import free_port
from lease_reaper.kube.api import PODS, Api, Login
from tests.kube.site import cluster_spec


@pytest.fixture
async def pod(site):
    """The name of a pod on a node whose kubelet echoes."""

    async def echo(request):
        stream = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await stream.prepare(request)
        async for message in stream:
            await stream.send_bytes(message.data)
        return stream

    app, port = web.Application(), free_port()
    app.router.add_get("/portForward/{namespace}/{pod}", echo)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=context).start()

    node = site.namespace
    site.plane.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}})
    status = {"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}]}
    status["daemonEndpoints"] = {"kubeletEndpoint": {"Port": port}}
    site.plane.set_status("node", node, status)
    cluster = site.create("RayCluster", "ray", cluster_spec())
    yield site.pod(cluster, "head", "127.0.0.9", nodeName=node)["metadata"]["name"]
    await runner.cleanup()


@pytest.fixture
async def proxy(plane):
    """The URL of an HTTP proxy that connects every client to the API server."""

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def connect(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        replies, requests = await asyncio.open_connection("127.0.0.1", urlsplit(plane.url).port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, requests), copy(replies, writer))

    async with await asyncio.start_server(connect, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def kubeconfig(site, cluster):
    config = json.loads(site.plane.kubeconfig.read_text())
    config["clusters"][0]["cluster"] |= cluster
    (path := site.folder / "kubeconfig").write_text(json.dumps(config))
    return str(path)


async def echoed(site, pod, cluster):
    async with Api(Login(kubeconfig=kubeconfig(site, cluster))) as api:
        assert await api.get(PODS, site.namespace, pod)
        async with api.forward(site.namespace, pod, 6379) as stream:
            await stream.send_bytes(b"\x00hello")
            return await stream.receive_bytes(timeout=60) == b"\x00hello"


def behind_a_firewall():
    """Nothing listens at this server's address, so only the proxy leads to the API server."""
    return {"server": f"https://127.0.0.1:{free_port()}"}


async def test_port_forwarding_goes_through_a_kubeconfigs_proxy(site, pod, proxy):
    assert await echoed(site, pod, behind_a_firewall() | {"proxy-url": proxy})


async def test_port_forwarding_goes_through_the_proxy_in_https_proxy(site, pod, proxy, monkeypatch):
    monkeypatch.setenv("https_proxy", proxy)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert await echoed(site, pod, behind_a_firewall())


async def test_port_forwarding_checks_the_name_that_a_kubeconfig_gives(site, pod):
    """The API server's certificate does not have the name localhost."""
    server = site.plane.url.replace("127.0.0.1", "localhost")
    assert await echoed(site, pod, {"server": server, "tls-server-name": "127.0.0.1"})


async def test_the_operators_watches_log_in_with_a_kubeconfigs_proxy(site, proxy, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", kubeconfig(site, {"proxy-url": proxy}))
    assert (await handlers.log_in()).proxy_url == proxy
