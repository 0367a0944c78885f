"""The outcomes that a finding can have, and the reasons for not killing a leak.

These values appear in JSON, metrics and stored reports. New ones may be added, but none may change.
"""

from enum import StrEnum


class Outcome(StrEnum):
    """What has come of a finding so far."""

    SUSPECT = "suspect"
    WOULD_REAP = "would-reap"
    REAPED = "reaped"
    HELD = "held"
    FAILED = "failed"
    ADVICE = "advice"

    @property
    def is_leaking(self) -> bool:
        return self in (Outcome.WOULD_REAP, Outcome.HELD, Outcome.FAILED)


class Hold(StrEnum):
    """Why a leak is held: reported, but not killed."""

    UNCONFIRMED = "unconfirmed"
    NOT_ENABLED = "not-enabled"
    NO_GCS_ROW = "no-gcs-row"
    DEAD_IN_GCS = "dead-in-gcs"
    NO_RAYLET_KILL = "no-raylet-kill"
    OTHER_LANGUAGE = "other-language"
    WORKER_IN_USE = "worker-in-use"
    GRANT_IN_DOUBT = "grant-in-doubt"
    UNLISTED = "unlisted"
    NO_RECORDED_DEATH = "no-recorded-death"
    OWNER_SILENT = "owner-silent"
    DETACHED_ACTOR_STARTING = "detached-actor-starting"
    WORK_INSIDE = "work-inside"
    GROUP_NOT_REMOVED = "group-not-removed"
    UNSUPPORTED_CALL = "unsupported-call"
    HOLDER_UNKNOWN = "holder-unknown"
    NEEDS_SIDECAR = "needs-sidecar"
    NO_REMEDY = "no-remedy"
    NODE_DRAINING = "node-draining"
    UNBOUNDED_SHUTDOWN = "unbounded-shutdown"
    SURVIVED_SIGKILL = "survived-sigkill"
    PAUSED = "paused"
    DRY_RUN = "dry-run"
    MODE_OFF = "mode-off"
    BREAKER_OPEN = "breaker-open"
    BUDGET_SPENT = "budget-spent"
    NOT_LEADER = "not-leader"
    POLICY_UNKNOWN = "policy-unknown"
    NOT_RECORDED = "not-recorded"
    HANDED_OVER = "handed-over"
    SHUTTING_DOWN = "shutting-down"

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Hold.UNCONFIRMED: "A failed read or a restart interrupted the proof. "
    "The reaper is proving the leak again, and you need do nothing.",
    Hold.NOT_ENABLED: "This kind is reaped only if you opt in: "
    "see reapUnresponsiveWorkers and reapOrphanChildren.",
    Hold.NO_GCS_ROW: "The GCS has no record of the actor, worker or placement group, "
    "and a missing record proves nothing. Check it by hand.",
    Hold.DEAD_IN_GCS: "The worker is dead already, and another process may have its pid. "
    "If the raylet keeps the lease, only a new raylet frees it, and that ends the node's work.",
    Hold.NO_RAYLET_KILL: "In this version of Ray, a raylet cannot be asked to end a silent worker. "
    "The worker may also be in use, and only be behind a firewall.",
    Hold.OTHER_LANGUAGE: "Only Python workers are reaped. Check the process by hand.",
    Hold.WORKER_IN_USE: "The worker has run tasks or owns objects that a job may still need. "
    "Check the process by hand.",
    Hold.GRANT_IN_DOUBT: "A pending actor may own this lease, and the raylet's replies are not "
    "seen to reach the GCS. Killing the worker could hang that actor. Check the network between "
    "the head and this node, with large packets too.",
    Hold.UNLISTED: "Ray lists only 129 workers per node, and this one is no longer among them. "
    "It is reaped once the node has no idle worker. To have every worker listed, raise "
    "RAY_worker_max_resource_analysis_iteration.",
    Hold.NO_RECORDED_DEATH: "The GCS has recorded no death that explains this lease, so the task's "
    "owner may be alive. Ask the job's team. Ending the worker would fail its task.",
    Hold.OWNER_SILENT: "A worker that may own the task does not answer, and may only be stopped "
    "or cut off. After five minutes, enforce ends the lease if its real owner is dead.",
    Hold.DETACHED_ACTOR_STARTING: "A dead worker made a detached actor that is still starting, and "
    "in this version of Ray the cure would end that actor too. The cure waits for it to start.",
    Hold.WORK_INSIDE: "Work still runs inside the bundle, and releasing the bundle would kill it.",
    Hold.GROUP_NOT_REMOVED: "The placement group lives on other nodes, and Ray can release only a "
    "whole group. The bundle is lost until the group or the node ends, and either would end work.",
    Hold.UNSUPPORTED_CALL: "This version of Ray lacks the call that cures the leak. "
    "Only a new raylet frees the resources, and that ends the node's work.",
    Hold.HOLDER_UNKNOWN: "Nobody can tell who holds these resources, so nothing is killed.",
    Hold.NEEDS_SIDECAR: "The actor is either dead or frozen, and only a sidecar can tell which. A "
    "sidecar reaps a dead one. Without one, ask the job's team: if the pid is gone from the pod, "
    "the lease ends with the child processes that this actor forked. Other workers' children look "
    "the same, and a frozen actor may be healthy.",
    Hold.NO_REMEDY: "This kind of leak has no automatic cure. A person has to end it.",
    Hold.NODE_DRAINING: "The node is draining or shutting down, and the leak ends with it.",
    Hold.UNBOUNDED_SHUTDOWN: "The cluster lets a dead actor take for ever to shut down. "
    "Set a finite actor_graceful_shutdown_timeout_ms.",
    Hold.SURVIVED_SIGKILL: "The process survived SIGKILL, so it is stuck in the kernel. "
    "The node may need a reboot.",
    Hold.PAUSED: "Kills are paused. Remove the annotation leasereaper.dev/paused-until to go on.",
    Hold.DRY_RUN: "The operator has the Helm value dryRun, which forbids every kill. "
    "Ask its administrator.",
    Hold.MODE_OFF: "leasereaper.dev/mode is off, and --enforce overrides only audit.",
    Hold.BREAKER_OPEN: "Several kills in a row freed nothing, or one hit a live actor. "
    "Find out why, then reset the breaker.",
    Hold.BUDGET_SPENT: "The limit on kills per minute is reached. Reaping resumes by itself.",
    Hold.NOT_LEADER: "This replica of the operator is not the leader.",
    Hold.POLICY_UNKNOWN: "The mode could not be read just before the kill. "
    "Reaping resumes once it can be read.",
    Hold.NOT_RECORDED: "A kill is recorded before it is sent, and the record could not be written. "
    "The log has the cause, unless the log itself cannot be written, as on a full disk.",
    Hold.HANDED_OVER: "The operator can inspect this node again, and takes the leak over.",
    Hold.SHUTTING_DOWN: "The reaper is shutting down.",
}
