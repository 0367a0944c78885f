"""Accounts and usage records for the tests of the fleet."""

from lease_reaper.account.holders import Allocation, Holder, Keeper, NodeAllocation
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.use import Use, UseState
from lease_reaper.model.waiting import NodeVerdict, Type, Waiting
from lease_reaper.reports.gpu_usage import GpuUsage, day_of
from lease_reaper.views.documents import timestamp

# 2027-01-15, at midnight in UTC.
MIDNIGHT = 1_799_971_200
HOUR, DAY = 3600, 86400
BUSY = Use(UseState.BUSY, 87, 30000)
IDLE = Use(UseState.IDLE, 0, 30000, 5400)


def node(number, holders=(), total=8, model="H100", unaccounted=0, **fields):
    resources = {"GPU": total, f"accelerator_type:{model}": 1}
    pod = f"research-gpu-workers-worker-{number:05d}"
    address = f"10.0.{number // 250}.{number % 250}"
    row = Node(f"{number:056x}", address, resources=resources, pod=pod, worker_group="gpu-workers")
    free = total - unaccounted - sum(each.amount for each in holders)
    return NodeAllocation(row, total, free, unaccounted, list(holders), total, **fields)


def actor(name, devices, use=BUSY, **fields):
    known = {"id": name.encode().hex().ljust(32, "0"), "pid": 4242, "job_id": "01000000"}
    known |= {"submission_id": "raysubmit_4cLkQ", "user": "alice", "since": MIDNIGHT}
    known |= {"amount": len(devices), "job_finished": False}
    return Holder(Type.ACTOR, name, devices=devices, use=use, **known | fields)


def leak(devices):
    return Holder(Type.LEAK, "Model", len(devices), devices, "ab" * 28, 77, kind="stale-lease")


def waiting(name, **fields):
    verdict = NodeVerdict(2, ["pod-a", "pod-b"], "full", "all 8 GPUs are in use")
    known = {"since": MIDNIGHT, "reason": "too little GPU is free", "cause": "full"}
    known |= {"job_id": "02000000", "user": "bob", "verdicts": [verdict]}
    return Waiting(Type.ACTOR, f"id-{name}", name, [{"GPU": 8, "CPU": 0.5}], **known | fields)


def account():
    """An account with one of everything."""
    inside = [actor("trainer", [4], detached=True), leak([5])]
    group = Holder(Type.PLACEMENT_GROUP, "train", 2, [4, 5], "cd" * 18, use=BUSY, inside=inside)
    replica = actor("chat", [2], Use(), amount=0.5, deployment="Chat", application="app")
    holders = [leak([3]), group, actor("notebook", [0, 1], IDLE), replica]
    keeper = Keeper("actor", "a detached actor runs here", "cache", "ef" * 16, since=MIDNIGHT)
    error = ReadError(Cause.UNREACHABLE, "Its agent did not answer in time.")
    nodes = [
        node(1, holders, busy_without_a_holder=[7]),
        node(2, total=4, model="T4", error=error),
        node(3, kept_by=[keeper]),
    ]
    return Allocation("GPU", nodes, [waiting("rollout")], notices=["A pod has GPUs to spare."])


def record(namespace, spans, rows=(), **status):
    """A GpuUsage. Each row is a dict of the fields that differ from a busy H100 of alice's."""
    usual = {"cluster": "ray", "team": namespace, "user": "alice", "model": "H100", "state": "busy"}
    status["counted"] = [{"start": timestamp(a), "end": timestamp(b)} for a, b in spans]
    status["rows"] = [usual | each for each in rows]
    metadata = {"namespace": namespace, "name": day_of(spans[0][0]).isoformat()}
    return GpuUsage.read({"metadata": metadata, "status": status})
