"""A claim is what one look shows. A finding is a claim with what was done about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from lease_reaper.core.facts import Node
from lease_reaper.core.resources import Resources


class Kind(StrEnum):
    STALE_LEASE = "stale-lease"
    ZOMBIE_ACTOR = "zombie-actor"
    UNRESPONSIVE_WORKER = "unresponsive-worker"
    GHOST_LEASE = "ghost-lease"
    LINGERING_WORKER = "lingering-worker"
    ORPHAN_CHILD = "orphan-child"
    STARVED_GPU = "starved-gpu"
    IDLE_PLACEMENT_GROUP = "idle-placement-group"
    IDLE_DEVICE_HOLDER = "idle-device-holder"

    @property
    def is_advice(self) -> bool:
        return self in (Kind.STARVED_GPU, Kind.IDLE_PLACEMENT_GROUP, Kind.IDLE_DEVICE_HOLDER)


# Amounts of resources, by the kind of leak and the resource's name.
Credit = dict[tuple[Kind, str], float]


class Outcome(StrEnum):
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
    """Why a proven leak is not reaped."""

    NOT_ENABLED = "not-enabled"
    NO_GCS_ROW = "no-gcs-row"
    NO_RAYLET_KILL = "no-raylet-kill"
    OTHER_LANGUAGE = "other-language"
    WORKER_IN_USE = "worker-in-use"
    NODE_DRAINING = "node-draining"
    UNBOUNDED_SHUTDOWN = "unbounded-shutdown"
    SURVIVED_SIGKILL = "survived-sigkill"
    PAUSED = "paused"
    BREAKER_OPEN = "breaker-open"
    BUDGET_SPENT = "budget-spent"
    NOT_LEADER = "not-leader"
    POLICY_UNKNOWN = "policy-unknown"
    SHUTTING_DOWN = "shutting-down"

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Hold.NOT_ENABLED: "This kind is reaped only if you opt in: "
    "see reapUnresponsiveWorkers and reapOrphanChildren.",
    Hold.NO_GCS_ROW: "The GCS has no row for the actor, and a missing row proves nothing. "
    "Check the process by hand.",
    Hold.NO_RAYLET_KILL: "This Ray's raylet has no call that ends a silent worker. "
    "End it by hand, or upgrade Ray.",
    Hold.OTHER_LANGUAGE: "Only Python workers are reaped. Check the process by hand.",
    Hold.WORKER_IN_USE: "The worker has run tasks or owns objects that a job may still need. "
    "Check the process by hand.",
    Hold.NODE_DRAINING: "The node is draining or shutting down, and the leak ends with it.",
    Hold.UNBOUNDED_SHUTDOWN: "The cluster lets a dead actor take for ever to shut down. "
    "Set a finite actor_graceful_shutdown_timeout_ms.",
    Hold.SURVIVED_SIGKILL: "It outlived SIGKILL, so it is stuck in the kernel. "
    "The node may need a reboot.",
    Hold.PAUSED: "Kills are paused. Remove the annotation leasereaper.dev/paused-until to go on.",
    Hold.BREAKER_OPEN: "Reaps in a row freed nothing. Find out why, then reset the breaker.",
    Hold.BUDGET_SPENT: "The reaps of this minute are used up. It goes on by itself.",
    Hold.NOT_LEADER: "This replica is not the leader.",
    Hold.POLICY_UNKNOWN: "The mode could not be read just before the kill. It goes on once it can.",
    Hold.SHUTTING_DOWN: "The reaper is shutting down.",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Claim:
    kind: Kind
    # What the claim is about, unique on its node: a worker id, or a pid with its start time.
    subject: str
    # One sentence that an engineer can check by hand.
    reason: str
    grace: float
    evidence: Mapping[str, object] = field(default_factory=dict)
    resources: Resources = field(default_factory=dict)
    worker_id: str | None = None
    actor_id: str | None = None
    pid: int | None = None
    class_name: str | None = None
    # Set where the proof itself falls short of a kill.
    hold: Hold | None = None
    # A kill has failed if a dump written this much later still shows the subject. The raylet gives
    # a silent worker 5 s before SIGKILL, and a dump's stamp is good to 2 s.
    kill_takes: float = 8


@dataclass(frozen=True, slots=True)
class Finding:
    claim: Claim
    node: Node
    outcome: Outcome
    hold: Hold | None
    first_seen: float
    changed: float
    inherited: Credit = field(default_factory=dict)
