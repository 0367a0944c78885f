"""`idle-gpu`: GPUs that are held and have done nothing for long, or that a finished RayJob keeps.

Idle work is healthy, and its owner may want it warm. So this is advice, and nothing is ever ended
for it. `account/use.py` has the rules by which a holder is idle.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lease_reaper.account.holders import Allocation, Holder, NodeAllocation
from lease_reaper.account.keepers import FINISHED_RAYJOB
from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import Advice, AdviceKind, Earlier, Scope
from lease_reaper.kinds.losses import how_to_release, owner_details
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.jobs import Job, whose
from lease_reaper.model.resources import describe, number
from lease_reaper.model.text import counted, printable
from lease_reaper.model.use import UseState
from lease_reaper.model.waiting import Type, Waiting, WaitingWork
from lease_reaper.runtime import clock

# Returns the cluster's latest account with the holders' use, or None if there is none.
LatestAccount = Callable[[], Allocation | None]

# For each type of holder: its noun, the field for its id, its flag of `release`, and what is lost.
_WORDS = {
    Type.ACTOR: ("Actor", "actor_id", "--actor", "its state, and whatever it has loaded"),
    Type.TASK: ("Task", "worker_id", None, "its progress"),
    Type.PLACEMENT_GROUP: (
        *("Placement group", "placement_group_id", "--group"),
        "every actor and task inside it",
    ),
}


class _Idle(NamedTuple):
    """One piece of advice, with the node on which it is reported."""

    node_id: str
    subject: str
    advice: Advice


class IdleGpu(AdviceKind):
    """Finds idle GPUs in an account that somebody else keeps. Without an account it finds none.

    Its subjects are the holders' ids, and the name of a finished RayJob. What spans several nodes
    is reported once, on the first of them.
    """

    name = "idle-gpu"
    scope = Scope.CLUSTER

    def __init__(self, latest_account: LatestAccount = lambda: None) -> None:
        self._latest_account = latest_account
        # The account from which `_advice` was made, which is by node id and then by subject.
        self._account: Allocation | None = None
        self._advice: dict[str, dict[str, Advice]] = {}

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        return list(self._advice_on(snapshot))

    async def advise(
        self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None
    ) -> Advice | None:
        return self._advice_on(snapshot).get(subject)

    def blocks(
        self, snapshot: NodeSnapshot, subject: str, evidence: Evidence, waiting: WaitingWork
    ) -> tuple[Waiting, ...]:
        leases = (each for each in snapshot.dump.leases if each.pid == evidence.pid)
        held = snapshot.balance.reservations.get(subject) or next(leases, None)
        return waiting.blocked_by(held.resources, snapshot.room, {}) if held else ()

    def _advice_on(self, snapshot: NodeSnapshot) -> dict[str, Advice]:
        if (account := self._latest_account()) is not self._account:
            self._account, self._advice = account, {}
            nodes = sorted(account.nodes if account else (), key=lambda each: each.node.id)
            seconds = snapshot.session.tuning.idle_gpu
            for each in (*_idle_holders(nodes, seconds), *_finished_rayjob(nodes, seconds)):
                self._advice.setdefault(each.node_id, {})[each.subject] = each.advice
        return self._advice.get(snapshot.node.id, {})


def _idle_holders(nodes: Sequence[NodeAllocation], seconds: float) -> Iterator[_Idle]:
    parts: dict[str, list[tuple[str, Holder]]] = defaultdict(list)
    for account in nodes:
        for holder in account.holders:
            use = holder.use
            is_idle = use.state is UseState.IDLE and (use.idle_seconds or 0) >= seconds
            # A leak has a finding of its own.
            if is_idle and holder.id and not holder.has_a_leak:
                parts[holder.id].append((account.node.id, holder))
    for subject, found in parts.items():
        yield _Idle(found[0][0], subject, _about_a_holder([x for _, x in found]))


def _about_a_holder(parts: Sequence[Holder]) -> Advice:
    """Describe an idle holder. Only a placement group has several parts, one on each node."""
    holder, resources = parts[0], {"GPU": number(sum(each.amount for each in parts))}
    use, job_id, is_a_group = holder.use, holder.job_id or "", holder.type is Type.PLACEMENT_GROUP
    jobs = {job_id: Job(job_id, submission_id=holder.submission_id, user=holder.user)}
    noun, id_field, flag, loss = _WORDS[holder.type]
    subject = f"{noun} {printable(holder.name, 60)}"
    if job_id:
        subject += f" of {'finished ' if holder.job_finished else ''}{whose(job_id, jobs)}"
    memory = f", with {use.memory_mib / 1024:.1f} GiB in use" if use.memory_mib else ""
    next_step = flag and how_to_release(flag, holder.id or "")
    if holder.managed_by:
        next_step = f"Ray {holder.managed_by.title()} manages it, so its owner must stop it there."
    # The calls of a placement group's workers on other nodes are not read.
    who = "None of its workers on GPU nodes has had a" if is_a_group else "It has had no"
    sentences = (
        f"{subject} has held {describe(resources)} at 0% for over "
        f"{_in_words(use.idle_seconds or 0)}{memory}.",
        "It is in the middle of one long call." if use.is_in_a_call else f"{who} call.",
        f"It may be kept ready on purpose, so ask its owner. Ending it would lose {loss}.",
        next_step,
    )
    return Advice(
        reason=" ".join(filter(None, sentences)),
        resources=resources,
        pid=holder.pid,
        details={id_field: holder.id, "name": holder.name}
        | (owner_details(job_id, jobs) if job_id else {}),
    )


def _finished_rayjob(nodes: Sequence[NodeAllocation], seconds: float) -> Iterator[_Idle]:
    kept = [
        (account, keeper)
        for account in nodes
        for keeper in account.kept_by
        if keeper.cause == FINISHED_RAYJOB
    ]
    # Deleting the RayJob deletes all its nodes, and someone may have started other work on them.
    if not kept or any(map(_may_be_working, nodes)):
        return
    first, keeper = kept[0]
    age = clock.wall_time() - keeper.since if keeper.since else None
    if age is None or age >= seconds:
        resources = {"GPU": number(sum(account.total for account, _ in kept))}
        advice = Advice(
            reason=f"{printable(keeper.reason, 300)}. For over {_in_words(age or seconds)} it "
            f"has kept {describe(resources)} in {counted(len(kept), 'pod')}, which nothing holds. "
            "Deleting the RayJob would end any other work that still runs on its cluster, and lose "
            "the logs and objects, so ask its owner.",
            resources=resources,
            details={"rayjob": keeper.name},
            # If the RayJob does not say when it finished, count from when it was first seen so.
            grace=seconds if age is None else 0,
        )
        yield _Idle(first.node.id, f"rayjob/{keeper.name}", advice)


def _may_be_working(account: NodeAllocation) -> bool:
    """Whether a node has work on its GPUs that is not known to be idle, or runs a task."""
    live = (each for each in account.holders if each.type is not Type.LEAK)
    return (
        bool(account.error or account.busy_without_a_holder)
        or any(each.use.state is not UseState.IDLE for each in live)
        or any(each.cause == "task" for each in account.kept_by)
    )


def _in_words(seconds: float) -> str:
    """A duration, rounded down. A finding keeps its first sentence, so that says "for over"."""
    units = (("day", 86400), ("hour", 3600), ("minute", 60))
    unit, length = next((x for x in units if seconds >= x[1]), ("second", 1))
    return counted(int(seconds // length), unit)
