"""Words the commands that a piece of advice ends with, so that they can be pasted into a shell.

Those for Python run wherever `ray.init()` finds the cluster, as in any of its pods. Whatever a
cluster has named is quoted twice: for Python, and for the shell.
"""

import shlex

from lease_reaper.model.facts import Actor, Node

# A report cuts a longer reason short, and half a command is worse than none.
_LONGEST_NAMES = 150


def _in_the_cluster(code: str) -> str:
    return "python -c " + shlex.quote(f'import ray; ray.init("auto"); {code}')


def end_actor(actor: Actor, node: Node, pid: int) -> str:
    """`ray.kill` takes a handle, and only an actor with a name can be asked for one."""
    name, namespace = _literal(actor.name), _literal(actor.namespace)
    if actor.name and len(name + namespace) <= _LONGEST_NAMES:
        return _in_the_cluster(f"ray.kill(ray.get_actor({name}, namespace={namespace}))")
    if node.namespace:
        return f"kubectl exec -n {node.namespace} {node.pod} -- sh -c 'kill {pid}'"
    return f"kill {pid}  # on node {node.id}"


def _literal(text: str) -> str:
    """In ASCII, and in double quotes where those will do."""
    return ascii(text) if '"' in text else f'"{ascii(text)[1:-1]}"'


def remove_group(group_id: str) -> str:
    return _in_the_cluster(
        "from ray.util.placement_group import PlacementGroup as Group; "
        f'ray.util.remove_placement_group(Group(ray.PlacementGroupID.from_hex("{group_id}")))'
    )


def replace_node(node: Node) -> str:
    # Only the API server gives a node its namespace, so these are names that Kubernetes allows.
    if node.namespace:
        return f"kubectl delete pod -n {node.namespace} {node.pod}"
    return (
        f"ray drain-node --node-id {node.id} "
        "--reason DRAIN_NODE_REASON_PREEMPTION --reason-message replace"
    )
