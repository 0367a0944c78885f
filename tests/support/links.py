"""Cuts network links by dropping packets, only ever in a network namespace made for the test."""

import contextlib
import itertools
import re
import socket
import subprocess

import psutil

from tests.support.local_ray import process_named

# With this setting the GCS never marks a node dead, however long its link is cut. The reaper cannot
# see the setting.
PATIENT = {"RAY_health_check_failure_threshold": "1000"}
# Which of the raylet's packets a one-way cut drops. With the last two choices, the GCS's calls
# still reach the raylet and are acknowledged.
ALL_PACKETS, ALL_PAYLOAD, LARGE_PACKETS = "", "tcp flags & psh != 0", "meta length > 1400"

_HEAD_GROUP_ID = 4343
_table_numbers = itertools.count()


def require_own_network():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "This is no fresh namespace."


def _add_rules(hook, rules):
    """Add the nftables rules in a new table, and return the table's name."""
    require_own_network()
    name, lines = f"cut{next(_table_numbers)}", "".join(f"{rule}\n" for rule in rules)
    chain = f"chain packets {{\ntype filter hook {hook} priority 0\n{lines}}}"
    table = f"table inet {name} {{\n{chain}\n}}\n"
    subprocess.run(["nft", "--file", "-"], input=table, text=True, check=True)
    return name


@contextlib.contextmanager
def dropping(matches, hook="postrouting"):
    table = _add_rules(hook, [f"{match} drop" for match in matches])
    try:
        yield
    finally:
        subprocess.run(["nft", "delete", "table", "inet", table], check=True)


def mark_connections_of_later_heads(cluster):
    """Mark the connections of every head that starts from now on.

    All nodes call from one address, so a head's connections are recognised by its Unix group id.
    """
    spawn = cluster.spawn

    def spawn_head_in_its_group(node, command, **options):
        group = {"group": _HEAD_GROUP_ID} if "--head" in command else {}
        return spawn(node, command, **options, **group)

    cluster.spawn = spawn_head_in_its_group
    _add_rules("output", [f"meta skgid {_HEAD_GROUP_ID} ct mark set 1"])


def _raylet_ports(node):
    connections = process_named(node, "raylet/raylet").net_connections()
    return {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}


def cut_replies(node, packets=ALL_PACKETS):
    """Drop what the raylet sends to a marked head, on the head's present and later connections."""
    return dropping((f"tcp sport {x} ct mark 1 {packets}" for x in _raylet_ports(node)), "input")


def cut_both_ways(node):
    ends = itertools.product(("sport", "dport"), _raylet_ports(node))
    return dropping((f"tcp {end} {port} ct mark 1" for end, port in ends), "input")


def cut_replies_to_grants(head, node):
    """Drop the raylet's replies only on the GCS's quietest connection, which carries the grants.

    Under TLS, a new Ray sends its polls on another connection.
    """
    ports = _raylet_ports(node)
    of_the_gcs = process_named(head, "gcs_server").net_connections()

    def segments_sent(connection):
        command = ["ss", "--tcp", "--info", f"sport = {connection.laddr.port}"]
        return int(re.search(r"data_segs_out:(\d+)", subprocess.check_output(command).decode())[1])

    quietest = min((x for x in of_the_gcs if x.raddr and x.raddr.port in ports), key=segments_sent)
    return dropping([f"tcp sport {quietest.raddr.port} tcp dport {quietest.laddr.port}"], "input")
