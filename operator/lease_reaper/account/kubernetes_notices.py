"""Writes the notices about a cluster's pods: those that wait, and those whose GPUs Ray lacks.

A notice has a time and never a duration, so that it stays the same while nothing changes.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from lease_reaper.model.facts import Node
from lease_reaper.model.kubernetes import KubernetesView, PodState, Upgrade
from lease_reaper.model.resources import number
from lease_reaper.model.text import counted

# The time that a pod gets to start Ray and join the cluster.
JOINING_SECONDS = 120


def notices(view: KubernetesView, nodes: Sequence[Node], now: float) -> list[str]:
    """One sentence for each pod in trouble, with the pod's name in it."""
    found = list(_upgrade(view.upgrade, view.cluster)) if view.upgrade else []
    if view.pod_failure:
        found.append(f"KubeRay cannot create a pod: {view.pod_failure}.")
    found += _unused_gpus(view.pods, nodes, now)
    return found + [f"Pod {trouble_of(pod)}." for pod in view.pods if pod.is_pending or pod.problem]


def trouble_of(pod: PodState) -> str:
    """Says why a pod does not run Ray. It begins with the pod's name."""
    if not (pod.is_pending or pod.problem):
        return f"{pod.name} has run since {_time(pod.since)}, and has not joined the Ray cluster"
    state = f"has been Pending since {_time(pod.since)}" if pod.is_pending else "is not running Ray"
    why = f" ({pod.problem})" if pod.problem else ", and Kubernetes reports no fault"
    return f"{pod.name} {state}{why}"


def stuck_upgrade(upgrade: Upgrade) -> str:
    """Says what blocks an upgrade that has `blocked_pods`."""
    blocked = upgrade.blocked_pods
    resource = blocked[0].gpu_resource
    old = (x for x in upgrade.old_pods if x.gpu_resource == resource and not x.is_unschedulable)
    return (
        f"upgrade of rayservice/{upgrade.service} is stuck: its new cluster {upgrade.new_cluster} "
        f"has {counted(len(blocked), 'pod')} Pending for lack of {resource}, while its old cluster "
        f"{upgrade.old_cluster} holds {sum(pod.gpus for pod in old)} until the new one serves"
    )


def _upgrade(upgrade: Upgrade, cluster: str) -> Iterator[str]:
    if blocked := upgrade.blocked_pods:
        lacking = f"{sum(pod.gpus for pod in blocked)} more {blocked[0].gpu_resource}"
        yield f"The {stuck_upgrade(upgrade)}. Make room for {lacking}, or undo the change."
    if cluster != upgrade.new_cluster:
        unready = (pod for pod in upgrade.new_pods if pod.is_pending or pod.problem)
        yield from (f"The new cluster's pod {trouble_of(pod)}." for pod in unready)


def _unused_gpus(pods: Sequence[PodState], nodes: Sequence[Node], now: float) -> Iterator[str]:
    known: Counter[str | None] = Counter()
    for node in nodes:
        known.update({node.pod: node.resources.get("GPU", 0)})
    for pod in pods:
        has = f"Pod {pod.name} has {pod.gpu_resource}: {pod.gpus}"
        if pod.is_pending or pod.problem or pod.gpus <= known[pod.name]:
            continue
        if pod.name in known:
            yield (
                f"{has}, and Ray knows of {number(known[pod.name]) or 'none'}, so the pod has "
                f"{counted(int(pod.gpus - known[pod.name]), 'GPU')} that Ray does not use. Check "
                "num-gpus in rayStartParams, and that the limit is on Ray's container."
            )
        # A node whose pod is not known may be in this pod.
        elif None not in known and now - pod.since > JOINING_SECONDS:
            yield f"{has}, and no live Ray node, so Ray uses none of them. Read the pod's log."


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")
