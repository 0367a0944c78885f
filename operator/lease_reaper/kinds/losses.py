"""Says what would be lost if a person replaced a node.

Advice says what was seen, whose it is and what would be lost. It prints no command that changes
anything, because people paste commands, and only the owner of some work knows if it can be spared.
"""

from lease_reaper.model.facts import Node


def of_replacing(node: Node) -> str:
    if node.is_head:
        return (
            "This is the head node: replacing it ends the drivers and the work on it and, unless "
            "the GCS is fault tolerant, every job of the cluster."
        )
    return "Replacing the node ends every actor and task on it, and loses the objects stored there."
