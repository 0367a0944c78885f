"""Made-up fleets, as the objects that an operator would store."""

import random
from datetime import timedelta

from lease_reaper.account.holders import Allocation, Holder, Keeper
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.use import Use, UseState
from lease_reaper.model.waiting import NodeVerdict, Type, Waiting
from lease_reaper.page.snapshot import Cluster, History, Scope, Snapshot
from lease_reaper.reports.cluster_report import ClusterReport
from lease_reaper.reports.display import Report
from lease_reaper.reports.gpu_convert import status_of
from lease_reaper.reports.gpu_report import GpuReport
from lease_reaper.reports.gpu_usage import GpuUsage, day_of, start_of
from lease_reaper.views.documents import timestamp
from tests.fleet import samples

API_VERSION = "leasereaper.dev/v1alpha1"
HOUR, DAY = 3600, 86400
USERS = ("alice", "bob", "carol", "dave", "erin", "frank")
NAMES = ("trainer", "rollout", "embedder", "notebook", "reranker", "evaluator", "tokenizer")
LEAKED_WORKER = "ab" * 28


def _object(kind, namespace, name, status):
    metadata = {"namespace": namespace, "name": name}
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "status": status}


def gpu_report(namespace, name, allocation, read_at, lasts=HOUR, **fields):
    times = {"observedAt": timestamp(read_at), "staleAfter": timestamp(read_at + lasts)}
    status = status_of(allocation).to_json() | times | {"team": namespace} | fields
    return _object("GpuReport", namespace, name, status)


def lease_report(namespace, name, read_at, findings=(), **fields):
    inspected = {"type": "Inspected", "status": "True", "reason": "AllNodesInspected"}
    inspected |= {"message": "", "lastTransitionTime": timestamp(read_at)}
    status = {"mode": "audit", "lastScanTime": timestamp(read_at), "conditions": [inspected]}
    return _object("LeaseReport", namespace, name, status | {"findings": list(findings)} | fields)


def stale_lease(now, pod, **fields):
    worker = {"actor_id": None, "owned": 0, "tasks_run": 0, "tasks_running": 0}
    return {
        "kind": "stale-lease",
        "outcome": "would-reap",
        "reason": "The raylet leases 1 GPU to pid 77 for Model.__init__; the GCS has no live actor "
        "on that worker, and the worker says that it has run nothing and owns nothing.",
        "nodeID": "1" * 56,
        "pod": pod,
        "pid": 77,
        "resources": {"GPU": 1},
        "workerID": LEAKED_WORKER,
        "subject": LEAKED_WORKER,
        "evidence": {"gcs": {"bound_actor": None}, "no_grant_in_flight": True, "worker": worker},
        "blocks": [{"type": "actor", "name": "rollout"}],
        "blockedRequests": 1,
        "firstSeen": timestamp(now - 1500),
        "failover": timestamp(now - 1560),
    } | fields


def usage_records(namespace, clusters, now, days, missing_day=None):
    """One GpuUsage a day. `clusters` has a name, a model and a number of GPUs for each cluster."""
    chance, records = random.Random(namespace), []
    for ago in range(days):
        day = day_of(now) - timedelta(days=ago)
        start, end = start_of(day), min(start_of(day) + DAY, now)
        if ago == missing_day:
            end = start + 15 * HOUR
        rows = []
        for name, model, count in clusters:
            busy, idle = (
                chance.uniform(0.5, 0.72) - 0.2 * (day.weekday() > 4),
                chance.uniform(0.05, 0.2),
            )
            shares = [(x, "busy", busy / 6) for x in USERS] + [
                (x, "idle", idle / 3) for x in USERS[:3]
            ]
            leaked = 0.04 * (chance.random() < 0.2)
            shares += [(None, "leaked", leaked), (None, "free", 1 - busy - idle - leaked)]
            place = {"cluster": name, "team": namespace, "model": model}
            rows += [
                place
                | {"state": state, "gpuSeconds": round(share * count * (end - start))}
                | ({"user": user} if user else {})
                for user, state, share in shares
            ]
        counted = [{"start": timestamp(start), "end": timestamp(end)}]
        records.append(
            _object("GpuUsage", namespace, day.isoformat(), {"counted": counted, "rows": rows})
        )
    return records


def node(cluster, number, holders=(), **fields):
    account = samples.node(number, holders, **fields)
    pod = f"{cluster}-gpu-worker-{random.Random(f'{cluster}{number}').getrandbits(20):05x}"
    object.__setattr__(account.node, "pod", pod)
    return account


def ordinary_nodes(cluster, count, now, model="H100", first=0):
    """Nodes with eight cards, of which most are busy, and some are idle or free."""
    chance, nodes = random.Random(cluster), []
    for number in range(first, first + count):
        size, holders = chance.choice([2, 4, 4, 8]), []
        for start in range(0, 8, size):
            draw, user = chance.random(), chance.choice(USERS)
            busy = Use(UseState.BUSY, chance.randint(35, 99), 61_000)
            idle = Use(UseState.IDLE, 0, 30_000, chance.randint(600, 3 * HOUR))
            if draw < 0.85:
                holder = samples.actor(
                    f"{chance.choice(NAMES)}-{number}",
                    range(start, start + size),
                    idle if draw < 0.1 and size < 8 else busy,
                    id=f"{chance.getrandbits(128):032x}",
                    since=now - chance.randint(3 * HOUR, 3 * DAY),
                    user=user,
                    submission_id=f"{user}-run-{chance.randint(10, 99)}",
                )
                holders.append(holder)
        nodes.append(node(cluster, number, holders, model=model))
    return nodes


def troubled_account(now):
    """A cluster with a leak, an idle holder, a placement group, a kept pod and work that waits."""
    since = {"since": now - 9 * HOUR}
    idle = Use(UseState.IDLE, 0, 120_000, 5 * HOUR)
    notebook = samples.actor("notebook", range(6), idle, detached=True, job_finished=True, **since)
    whose = {"user": "carol", "submission_id": "llama-sft-41", **since}
    inside = [samples.actor("TrainWorker", range(8), **whose)]
    group = Holder(
        Type.PLACEMENT_GROUP,
        "sft",
        8,
        range(8),
        "cd" * 18,
        use=samples.BUSY,
        inside=inside,
        **whose,
    )
    reason = "the detached actor cache (user dave) runs here, with no GPU"
    nodes = [
        node("finetune", 1, [samples.leak([7]), notebook]),
        *(node("finetune", number, [group]) for number in (2, 3)),
        node("finetune", 4, kept_by=[Keeper("actor", reason)], model="A100"),
        *ordinary_nodes("finetune", 2, now, first=5),
    ]
    verdicts = [
        NodeVerdict(1, [nodes[0].node.pod], "leak", "a leak holds the GPU that it needs"),
        NodeVerdict(
            5, [x.node.pod for x in nodes[1:3]], "affinity", "it is pinned to another node"
        ),
    ]
    rollout = Waiting(
        *(Type.ACTOR, "ef" * 16, "rollout", [{"GPU": 2}], now - 1400, "a leak holds what it needs"),
        cause="leak",
        user="bob",
        submission_id="ppo-7",
        verdicts=verdicts,
    )
    return Allocation("GPU", nodes, [rollout])


def small_fleet(now):
    """Seven clusters of four teams, with one of each sort of trouble, and two weeks of usage."""
    troubled = troubled_account(now)
    leak = stale_lease(now, troubled.nodes[0].node.pod)
    objects = [
        gpu_report("research", "finetune", troubled, now - 20, owner="rayjob/finetune"),
        lease_report("research", "finetune", now, [leak]),
    ]
    others = [
        ("research", "pretrain", "H100", 16),
        ("search", "embeddings", "L4", 5),
        ("search", "ranker", "A100", 3),
        ("serving", "chat", "H100", 8),
        ("vision", "detector", "A100", 4),
        ("vision", "labelling", "L4", 2),
    ]
    for namespace, name, model, count in others:
        nodes, waiting, totals = ordinary_nodes(name, count, now, model), [], {}
        if name == "detector":
            error = ReadError(Cause.UNREACHABLE, "Its dashboard agent did not answer in time.")
            nodes[0] = node(name, 0, model=model, error=error)
        if name == "embeddings":
            reason = "no node has 4 GPUs free, and the worker group gpu is at maxReplicas (5)"
            task = Type.TASK, "0a" * 24, "embed_batch", [{"GPU": 4}], now - 380, reason
            waiting = [Waiting(*task, user="erin", cause="max-replicas")] * 12
        if name == "chat":
            totals = {"reclaimedGPUs": 5, "totals": {"reaps": 5, "gcsRestarts": 3}}
        objects.append(gpu_report(namespace, name, Allocation("GPU", nodes, waiting), now - 40))
        objects.append(lease_report(namespace, name, now, **totals))
    for namespace in sorted({each[0] for each in others}):
        clusters = [(x, model, 8 * n) for where, x, model, n in others if where == namespace]
        objects += usage_records(namespace, clusters, now, 14, missing_day=4)
    return objects


def large_fleet(now, clusters=100, largest=2000, days=30):
    """Clusters of 20 nodes, two to a team, of which the first has `largest` nodes instead."""
    objects = []
    for number in range(clusters):
        namespace, name = f"team-{number // 2:02d}", f"cluster-{number:03d}"
        nodes = ordinary_nodes(name, 20 if number else largest, now)
        waiting = [
            samples.waiting(f"queued-{n}", since=now - n) for n in range(3 if number else 300)
        ]
        findings = [
            stale_lease(now, "pod", subject=f"{n:056x}") for n in range(0 if number else 50)
        ]
        objects.append(gpu_report(namespace, name, Allocation("GPU", nodes, waiting), now))
        objects.append(lease_report(namespace, name, now, findings))
        if number % 2:
            both = [(f"cluster-{each:03d}", "H100", 160) for each in (number - 1, number)]
            objects += usage_records(namespace, both, now, days)
    return objects


def as_read(objects, now, scope=None):
    """The snapshot and the history that the page would have after reading these objects."""

    def of_kind(kind):
        return [each for each in objects if each["kind"] == kind]

    leases = {(x.namespace, x.name): x for x in map(Report.read, of_kind("LeaseReport"))}
    reports = map(GpuReport.read, of_kind("GpuReport"))
    clusters = [Cluster.of(ClusterReport(each, now), leases.get(each.place)) for each in reports]
    history = History.of([GpuUsage.read(each) for each in of_kind("GpuUsage")], now)
    return Snapshot(scope or Scope(), now, clusters, list(leases.values())), history
