"""Tests of the flags of `ui`, and of how it opens a browser."""

import socket

import pytest

from tests.page.command import running_ui
from tests.support import product
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-A", "-n", "team"], "contradict each other"),
        (["research", "-A"], "contradict each other"),
        (["--address", "127.0.0.1:1", "-A"], "Leave out -n and -A"),
        (["--address", "127.0.0.1:1", "research"], "each name a cluster"),
        (["--kubeconfig", "/nonexistent/config"], "does not exist"),
    ],
)
def test_wrong_flags_give_a_clear_error_and_no_link(flags, message):
    done = product.run("ui", *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_the_browser_gets_a_one_time_link_to_a_page_that_says_why_ray_cannot_be_read(tmp_path):
    opened, browser = tmp_path / "opened", tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" >{opened}.new && mv {opened}.new {opened}\n')
    browser.chmod(0o755)
    # Nothing listens on this port, and nothing else can take it.
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with running_ui("--address", address, env={"BROWSER": str(browser)}) as link:
            until(opened.exists, "the browser to start")
            one_time_link = opened.read_text().strip()
            assert one_time_link != link
            assert [product.get(one_time_link)[0] for _ in range(2)] == [200, 403]
            until(lambda: f"The GCS at {address}" in product.get(link)[1], "the failed read")
            assert "This cluster could not be read" in product.get(link)[1]
            assert "Usage comes from the operator" in product.get(f"{link}?view=usage")[1]
