"""Says which team a RayCluster belongs to."""

from collections.abc import Mapping

from lease_reaper.kube.objects import Cluster, Owner


def team_of(
    cluster: Cluster, owner: Owner | None, namespace_labels: Mapping[str, str], label: str
) -> str:
    """The team label of the cluster, its owner or its Namespace, or else the namespace's name."""
    nearest_first = cluster.labels, owner.labels if owner else {}, namespace_labels
    return next((each[label] for each in nearest_first if each.get(label)), cluster.namespace)
