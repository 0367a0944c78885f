"""Tests how a sidecar turns the operator's answer at `/policy` into its own policy."""

import math

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from lease_reaper.model.policy import Mode
from lease_reaper.settings import Settings
from lease_reaper.sidecar.policy import RemotePolicy

ENFORCE = {
    "mode": "enforce",
    "hold": None,
    "reap_unresponsive_workers": False,
    "reap_orphan_children": False,
    "graceful_shutdown_seconds": 30,
    "operator_inspects_node": True,
    "kinds": ["stale-lease"],
}


async def source_after(*answers, **settings):
    """Return a RemotePolicy that has received each answer in turn. The server is then stopped."""
    left = list(answers)

    async def answer(_):
        return web.json_response(left.pop(0))

    app = web.Application()
    app.router.add_get("/policy", answer)
    async with TestServer(app) as server:
        source = RemotePolicy(Settings(operator_url=str(server.make_url("/")), **settings))
        for _ in answers:
            await source.refresh()
    return source


@pytest.mark.parametrize(
    ("theirs", "own", "expected"),
    [
        ("enforce", {}, Mode.ENFORCE),
        ("enforce", {"mode": "audit"}, Mode.AUDIT),
        ("enforce", {"dry_run": True}, Mode.AUDIT),
        ("audit", {"mode": "enforce"}, Mode.AUDIT),
    ],
)
async def test_the_sidecar_enforces_only_if_the_operator_and_its_own_settings_allow(
    theirs, own, expected
):
    assert (await source_after(ENFORCE | {"mode": theirs}, **own)).policy.mode is expected


async def test_the_sidecar_audits_if_it_cannot_read_the_operators_answer():
    assert (await source_after(ENFORCE, {"mode": "enforce"})).policy.mode is Mode.AUDIT


async def test_the_sidecar_leaves_to_the_operator_only_the_kinds_that_the_operator_names():
    source = await source_after(ENFORCE | {"kinds": ["stale-lease", "a-kind-of-a-later-release"]})
    assert source.policy.delegated == {"stale-lease"}


async def test_the_sidecar_audits_if_the_operator_does_not_answer():
    source = await source_after(ENFORCE)
    await source.refresh()
    assert source.policy.mode is Mode.AUDIT


@pytest.mark.parametrize(("said", "taken"), [(600, 600), (None, math.inf)])
async def test_the_sidecar_learns_the_graceful_shutdown_timeout_from_the_operator(said, taken):
    assert (
        await source_after(ENFORCE | {"graceful_shutdown_seconds": said})
    ).graceful_shutdown == taken
