"""`pinned-arguments`: a request waits for object-store memory that dead leases still pin.

A raylet pins a task's arguments while its lease lasts, and admits no more once those fill most of
the store. When the task's owner is killed, it can forget to unpin them (ray-project/ray#64627).
Only a new raylet cures that, so this is advice.
"""

from collections.abc import Iterable

from lease_reaper.checks.check import Check
from lease_reaper.checks.leases import known_leases
from lease_reaper.model import losses
from lease_reaper.model.dump import Dump, Lease
from lease_reaper.model.facts import Node
from lease_reaper.model.findings import Evidence, Kind
from lease_reaper.model.resources import accelerators, fits
from lease_reaper.model.text import counted
from lease_reaper.model.verdicts import Healthy, Leak, Verdict
from lease_reaper.model.waiting import Type, Waiting, WaitingWork
from lease_reaper.reads.look import Look


class PinnedArguments(Check):
    """Its one subject is the node. The dump has all that it needs."""

    kind = Kind.PINNED_ARGUMENTS

    async def subjects(self, look: Look) -> list[str]:
        return [self.kind] if look.dump.waiting_for_memory else []

    async def judge(self, look: Look, subject: str) -> Verdict:
        return prove(look.dump, (await known_leases(look)).values(), look.node)

    def blocks(self, look: Look, evidence: Evidence, waiting: WaitingWork) -> tuple[Waiting, ...]:
        with_room = waiting.wanting(x for x in waiting.parts if fits(x, look.dump.free))
        return tuple(each for each in with_room if each.type is not Type.PLACEMENT_GROUP)


def prove(dump: Dump, leases: Iterable[Lease], node: Node) -> Verdict:
    """The dump does not say whose the bytes are, so there must be no lease that could own them."""
    may_be_in_use = dump.starting or any(lease.may_be_for_a_task for lease in leases)
    # A constructor's arguments stay pinned while it runs, and it is among the grants so long.
    is_constructing = dump.grants is None or any(each.is_constructor for each in dump.grants)
    if may_be_in_use or is_constructing or not (dump.waiting_for_memory and dump.pinned_bytes):
        return Healthy()
    evidence = Evidence(
        kind=Kind.PINNED_ARGUMENTS,
        subject=Kind.PINNED_ARGUMENTS,
        reason=f"The raylet pins {dump.pinned_bytes / 1e6:.0f} MB of arguments for leases that no "
        f"longer exist, and that holds back {counted(dump.waiting_for_memory, 'request')}. Only a "
        f"new raylet frees them. {losses.of_replacing(node)}",
        grace=0,
        resources=accelerators(dump.free),
        details={"pinned_bytes": dump.pinned_bytes, "requests": dump.waiting_for_memory},
    )
    return Leak(evidence)
