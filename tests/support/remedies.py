"""Sends a remedy by itself, with no finding and no last check."""

from dataclasses import replace

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.model.dump import Dump
from lease_reaper.model.tuning import Tuning
from lease_reaper.reads.session import Session


async def send(remedy, client, node, cause="A test.", *, through_the_worker=False):
    snapshot = NodeSnapshot(Session(client, Tuning()), node, Dump(node.id, "digest"))
    async with remedy.prepare(client, snapshot) as connection:
        if through_the_worker:
            connection = replace(connection, raylet=None)
        await remedy.send(connection, cause)
