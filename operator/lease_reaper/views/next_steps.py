"""Says what a person can do next about a leak.

Each command needs only `lease-reaper` itself, and changes nothing. Advice has its next step in its
own reason.
"""

from lease_reaper.kinds.registry import REMOTE_KINDS
from lease_reaper.model.names import ClusterNames
from lease_reaper.model.outcomes import Outcome


def next_step(kind: str, outcome: str, cluster: ClusterNames) -> str | None:
    """The next step for a leak, or None for any other finding.

    Without the arguments that choose the cluster on a command line, the step has no command.
    """
    advice, arguments = _WHERE_TO_READ_ON.get(outcome), cluster.arguments
    if outcome == Outcome.WOULD_REAP and cluster.a_proof_was_wrong:
        advice = "Do not reap it, because an earlier proof was wrong."
    elif outcome == Outcome.WOULD_REAP and kind in REMOTE_KINDS:
        if arguments is None:
            return "To reap it, turn on enforce: see docs/enforce.md."
        return f"To check it again, run `lease-reaper scan {arguments}`. Add --enforce to reap it."
    if advice is None or arguments is None:
        return advice
    return f"{advice} To see who holds GPUs and who waits, run `lease-reaper gpus {arguments}`."


_WHERE_TO_READ_ON: dict[str, str] = {
    Outcome.WOULD_REAP: "Only its sidecar can reap it, under enforce: see docs/enforce.md.",
    Outcome.HELD: "Before you end anything, read docs/findings.md#holds.",
    Outcome.FAILED: "To find the cause, follow docs/runbook.md#rayleasereapfailed.",
}
