"""Puts a RayCluster, its owner and their pods together as one `KubernetesView`."""

from collections.abc import Awaitable, Callable, Iterable, Sequence

from lease_reaper.kube.objects import Cluster, Owner, Pod
from lease_reaper.model.kubernetes import KubernetesView, PodState, Upgrade

# Returns the pods of the RayCluster with that name, in the same namespace.
PodsOf = Callable[[str], Awaitable[Sequence[Pod]]]


async def view_of(
    cluster: Cluster, pods: Sequence[Pod], owner: Owner | None, pods_of: PodsOf
) -> KubernetesView:
    """Build the view. `pods_of` is called only for the other cluster of an upgrade."""
    own, upgrade = _states(pods), None
    if cluster.owner and owner and owner.upgrade and cluster.name in owner.upgrade:
        old, new = [
            own if name == cluster.name else _states(await pods_of(name)) for name in owner.upgrade
        ]
        upgrade = Upgrade(cluster.owner.name, *owner.upgrade, old, new)
    return KubernetesView(
        cluster.name,
        cluster.autoscales,
        cluster.groups,
        own,
        cluster.pod_failure,
        upgrade,
        owner.finished_job if owner else None,
    )


def _states(pods: Iterable[Pod]) -> list[PodState]:
    return sorted((pod.state for pod in pods if pod.state), key=lambda x: (x.since, x.name))
