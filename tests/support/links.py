"""Drops packets, and only ever in a network namespace that was made for that."""

import contextlib
import socket
import subprocess

import psutil

from tests.support.local_ray import process_named

# The GCS then gives up on no node, however long its link is cut. The reaper cannot see this.
PATIENT = {"RAY_health_check_failure_threshold": "1000"}


def require_own_network():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "This is no fresh namespace."


@contextlib.contextmanager
def dropping(matches):
    require_own_network()
    rules = "".join(f"{match} drop\n" for match in matches)
    chain = f"chain packets {{\ntype filter hook postrouting priority 0\n{rules}}}"
    table = f"table inet cut {{\n{chain}\n}}\n"
    subprocess.run(["nft", "--file", "-"], input=table, text=True, check=True)
    try:
        yield
    finally:
        subprocess.run(["nft", "delete", "table", "inet", "cut"], check=True)


def cut_between(head, node):
    """Drop what the raylet sends on the connections that the GCS opened: its replies."""
    gcs, raylet = process_named(head, "gcs_server"), process_named(node, "raylet/raylet")
    listening = {c.laddr.port for c in raylet.net_connections() if c.status == psutil.CONN_LISTEN}
    links = [c for c in gcs.net_connections() if c.raddr and c.raddr.port in listening]
    assert links
    return dropping(f"tcp sport {c.raddr.port} tcp dport {c.laddr.port}" for c in links)
