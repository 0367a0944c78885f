"""A stand-in for a kubelet's port forwarding, so that commands can reach local Ray nodes by name.

The API server is real: it checks the user's rights, and passes each WebSocket on to this server.
"""

import asyncio
import contextlib
import ssl
import threading

import trustme
from aiohttp import web

from lease_reaper.demo.cluster import free_port


@contextlib.contextmanager
def kubelet(plane, node_name):
    """Forward ports to each pod with this `nodeName`, at its own IP, which must be on loopback."""

    async def forward(request):
        path = "/api/v1/namespaces/{namespace}/pods/{pod}".format_map(request.match_info)
        ip, port = plane.read(path)["status"]["podIP"], int(request.query["port"])
        assert ip.startswith("127.")
        stream = web.WebSocketResponse(protocols=["v4.channel.k8s.io"], max_msg_size=0)
        await stream.prepare(request)
        for channel in (b"\x00", b"\x01"):
            await stream.send_bytes(channel + port.to_bytes(2, "little"))
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(ip, port)

            async def to_the_client():
                with contextlib.suppress(OSError):
                    while data := await reader.read(1 << 16):
                        await stream.send_bytes(b"\x00" + data)
                await stream.close()

            sending = asyncio.create_task(to_the_client())
            async for message in stream:
                writer.write(message.data[1:])
            sending.cancel()
            writer.close()
        return stream

    app, port, loop = web.Application(), free_port(), asyncio.new_event_loop()
    app.router.add_get("/portForward/{namespace}/{pod}", forward)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    runner = web.AppRunner(app, shutdown_timeout=1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start())
    plane.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node_name}})
    addresses = [{"type": "InternalIP", "address": "127.0.0.1"}]
    endpoints = {"kubeletEndpoint": {"Port": port}}
    plane.set_status("node", node_name, {"addresses": addresses, "daemonEndpoints": endpoints})
    serving = threading.Thread(target=loop.run_forever, daemon=True)
    serving.start()
    try:
        yield
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(60)
        loop.call_soon_threadsafe(loop.stop)
        serving.join()
        loop.close()
