"""Runs the command `scan` against the model, on a virtual clock."""

import asyncio

from lease_reaper.cli import scan, wiring
from lease_reaper.settings import Settings
from tests.simulation.platform import on_virtual_time
from tests.support.model import World


def scan_the_model(monkeypatch, arrange, **settings):
    """Run `scan` after `arrange(world, node)` has set up. Returns the exit code and the world."""
    world = World()

    def scanner(way, listener, once):
        world.policy = way.source.policy
        world.listeners.append(listener)
        arrange(world, world.add_node())
        world.dumping = asyncio.create_task(world.write_dumps())
        world.scanner = world.new_scanner()
        return world.scanner

    monkeypatch.setattr(wiring, "scanner", scanner)
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    monkeypatch.setattr(scan.asyncio, "run", lambda main: on_virtual_time(lambda: main))
    return scan.run(Settings(address="model:6379", **settings), wiring.Where()), world
