"""What a person can do about each cause of a wait. No sentence here tells anyone to end work."""

from collections.abc import Mapping

from lease_reaper.model.waiting import WaitCause

CURES: Mapping[str, str] = {
    WaitCause.FULL: "It starts when other work ends, or when a node that it can use is added.",
    WaitCause.FRAGMENTED: "Add a node, or ask for smaller parts.",
    WaitCause.DEVICES_SHARED: "Ask for fractions that fill a device evenly, such as 0.5 or 0.25.",
    WaitCause.STARVED: "Ask for less of what is short, or keep other work off the GPU nodes.",
    WaitCause.PINNED: "Submit it again without the node affinity, or wait for that node.",
    WaitCause.NOT_MOVED: "Submit it again, or wait for that node.",
    WaitCause.REPLICA_LIMIT: "Add a node, raise max_replicas_per_node, or lower num_replicas.",
    WaitCause.BUNDLE_FULL: "Reserve more in the bundle, or ask for less inside it.",
    WaitCause.DEADLOCK: "Have the creator ask for less, or reserve room for both beforehand.",
    WaitCause.LEAK: "Run `scan` to prove the leak, and to see how to free what it holds.",
    WaitCause.TOO_LARGE: "Add a node that is large enough, or ask for less.",
    WaitCause.TOO_FEW_NODES: "Add nodes, or ask for fewer bundles or a looser strategy.",
    WaitCause.NO_SUCH_RESOURCE: "Add a node with that resource, or correct the request.",
    WaitCause.NO_SUCH_ACCELERATOR: "Add such a node, or change the accelerator_type.",
    WaitCause.NO_SUCH_LABEL: "Add a node with that label, or change the selector.",
    WaitCause.NO_SUCH_NODE: "Submit it again for a node that can take it, or for any node.",
    WaitCause.DRAINING: "A draining node takes no new work. Add a node in its place.",
    WaitCause.BUNDLE_TOO_SMALL: "Reserve more in the bundle, or ask for less inside it.",
    WaitCause.GROUP_REMOVED: "It can never start. Submit it again in another placement group.",
    WaitCause.WORKER_NOT_REGISTERED: "Check its runtime_env, and raylet.out on that node.",
    WaitCause.GROUP_NOT_PLACED: "It starts once its placement group has been placed.",
    WaitCause.ARGUMENTS: "Look at the work that makes its arguments, and at the object store.",
    WaitCause.STARTING: "Wait. A runtime_env can take minutes to install.",
    WaitCause.LAUNCHING: "Wait for the new node, and then ask again.",
    WaitCause.POD_STARTING: "Wait for the new node, and then ask again.",
    WaitCause.MAX_REPLICAS: "Raise maxReplicas to allow another node.",
    WaitCause.NO_GROUP_FITS: "Ask for what a worker group declares, or add a group that fits.",
    WaitCause.POD_PENDING: "Run `kubectl describe pod` on that pod to see its Events.",
    WaitCause.POD_NOT_JOINED: "Read that pod's log.",
    WaitCause.POD_NOT_CREATED: "Fix what KubeRay reports. It then tries again by itself.",
    WaitCause.UPGRADE_STUCK: "Add GPUs for the time of the upgrade, or undo the change.",
}
