"""Bad input gets exit code 2 and one line that names the cause and the cure."""

import socket
import subprocess
import sys
import threading
from importlib.metadata import version
from pathlib import Path

import pytest

from lease_reaper.demo.cluster import free_port
from tests.support import product


def refusal(*arguments, **options):
    done = product.run(*arguments, **options)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("address", "named"),
    [
        ("ray://127.0.0.1:10001", "Ray Client server. Give the address of the GCS"),
        ("http://127.0.0.1:8265", "dashboard. Give the address of the GCS"),
        ("auto", "HOST:PORT"),
    ],
)
def test_the_wrong_kind_of_address(address, named):
    assert named in refusal("scan", "--address", address)
    assert named in refusal("watch", env={"RAY_ADDRESS": address})


@pytest.mark.parametrize("command", ["gpus", "ui"])
def test_a_flag_for_kubernetes_wins_over_an_address_in_the_environment(command, tmp_path):
    missing = tmp_path / "missing"
    assert str(missing) in refusal(command, "--kubeconfig", missing, env={"RAY_ADDRESS": "auto"})


def test_no_address():
    assert "Neither --address nor RAY_ADDRESS" in refusal("scan")


def test_an_address_where_nothing_listens():
    line = refusal("scan", "--address", f"127.0.0.1:{free_port()}")
    assert "refused the connection. Check that the head is up" in line


@pytest.mark.parametrize("greeting", [b"", b"SSH-2.0-OpenSSH\r\n", b"HTTP/1.1 400 Bad\r\n\r\n"])
def test_a_port_that_is_not_ray(greeting):
    connections = []

    def greet():
        connections.append(server.accept()[0])
        connections[0].sendall(greeting)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=greet, daemon=True).start()
        line = refusal("scan", "--address", f"127.0.0.1:{server.getsockname()[1]}")
    connections[0].close()
    assert "that this is its GCS port" in line


@pytest.mark.parametrize(
    ("flags", "settings", "named"),
    [
        (["--enforce", "--dry-run"], {}, "contradict"),
        (["--output", "yaml"], {}, "table, json"),
        ([], {"mdoe": "enforce"}, "Did you mean LEASE_REAPER_MODE?"),
        ([], {"mode": "enforcing"}, "LEASE_REAPER_MODE='enforcing' is not valid"),
        ([], {"mode": "off"}, "nothing to do"),
        ([], {"exposed_grace_seconds": 0}, "LEASE_REAPER_EXPOSED_GRACE_SECONDS"),
        ([], {"zombie_actor_grace_seconds": "nan"}, "LEASE_REAPER_ZOMBIE_ACTOR_GRACE_SECONDS"),
    ],
)
def test_a_wrong_flag_or_setting(flags, settings, named):
    assert named in refusal("scan", "--address", "127.0.0.1:1", *flags, **settings)


def test_the_variables_of_a_kubernetes_service_are_no_settings():
    links = {"service_host": "10.0.0.1", "port": "tcp://10.0.0.1:80", "port_80_tcp_addr": "x"}
    assert "Neither --address" in refusal("scan", **links)


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        assert "Cannot listen" in refusal("watch", "--address", "127.0.0.1:1", "--listen", listen)


@pytest.mark.parametrize("content", [None, "", "users: [token: sesame", "clusters: 3"])
def test_a_kubeconfig_that_cannot_be_used(tmp_path, content):
    if content is not None:
        (tmp_path / "config").write_text(content)
    line = refusal("operator", env={"KUBECONFIG": str(tmp_path / "config")})
    assert "KUBECONFIG" in line
    assert "sesame" not in line
    assert ("config does not exist" in line) == (content is None)


def test_a_kubeconfig_in_the_home_of_no_user():
    assert "does not exist" in refusal("report", env={"KUBECONFIG": "~no-such-user/config"})


@pytest.mark.parametrize(
    ("flag", "said"),
    [("-h", "gpus"), ("--help", "scan"), ("--version", version("ray-lease-reaper"))],
)
def test_the_kubectl_plugin_has_the_help_and_version_of_the_whole(flag, said):
    plugin = Path(sys.executable).with_name("kubectl-lease_reaper")
    assert said in subprocess.check_output([plugin, flag], env=product.environment(), text=True)


def test_gpus_refuses_the_object_store_which_no_holder_has():
    line = refusal("gpus", "--address", "127.0.0.1:1", "--resource", "object_store_memory")
    assert "objects hold that" in line
