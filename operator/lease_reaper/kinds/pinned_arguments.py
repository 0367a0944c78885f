"""`pinned-arguments`: a request waits for object store memory that dead leases still pin.

A raylet pins a task's arguments while the task's lease lasts, and grants no more requests once
pinned arguments fill most of the store. If the task's owner is killed, the raylet can forget to
unpin them (ray-project/ray#64627). Only a new raylet cures that, so this is advice.
"""

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds import losses
from lease_reaper.kinds.kind import THE_NODE, Advice, AdviceKind, Earlier
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.resources import accelerators
from lease_reaper.model.text import counted
from lease_reaper.model.waiting import Waiting, WaitingWork


class PinnedArguments(AdviceKind):
    """Finds pinned arguments that no lease could own. The dump has all the facts."""

    name = "pinned-arguments"
    event_reason = "WorkBlocked"

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        return [THE_NODE] if snapshot.dump.waiting_for_memory else []

    async def advise(
        self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None
    ) -> Advice | None:
        dump, leases = snapshot.dump, (await snapshot.known_leases()).values()
        # The dump does not say whose the bytes are, so there must be no lease that could own them.
        has_tasks = dump.starting or any(lease.may_be_for_a_task for lease in leases)
        # A constructor pins its arguments too, and the dump counts its grant while it runs.
        has_constructors = dump.grants is None or any(x.is_constructor for x in dump.grants)
        if has_tasks or has_constructors or not (dump.waiting_for_memory and dump.pinned_bytes):
            return None
        return Advice(
            reason=f"The raylet pins {dump.pinned_bytes / 1e6:.0f} MB of arguments for leases that "
            f"no longer exist, and that holds back {counted(dump.waiting_for_memory, 'request')}. "
            f"Only a new raylet frees them. {losses.of_replacing(snapshot.node)}",
            details={
                "pinned_bytes": dump.pinned_bytes,
                "requests": dump.waiting_for_memory,
                "free": accelerators(dump.free),
            },
        )

    def blocks(
        self, snapshot: NodeSnapshot, subject: str, evidence: Evidence, waiting: WaitingWork
    ) -> tuple[Waiting, ...]:
        return waiting.with_room_on(snapshot.room)
