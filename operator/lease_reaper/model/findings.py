"""Defines the words in which findings are reported: kinds, outcomes, and reasons to hold.

These values appear in JSON, metrics and stored reports, so they may be added to and never changed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from lease_reaper.model.facts import Actor, Node
from lease_reaper.model.remedies import NoRemedy, Remedy
from lease_reaper.model.replies import ReplyWatch
from lease_reaper.model.resources import Resources
from lease_reaper.model.waiting import Waiting


class Kind(StrEnum):
    """Each has a file of the same name in `checks/`."""

    STALE_LEASE = "stale-lease"
    ZOMBIE_ACTOR = "zombie-actor"
    UNRESPONSIVE_WORKER = "unresponsive-worker"
    ORPHANED_TASK = "orphaned-task"
    LEAKED_BUNDLE = "leaked-bundle"
    UNACCOUNTED_RESOURCES = "unaccounted-resources"
    GHOST_LEASE = "ghost-lease"
    LINGERING_WORKER = "lingering-worker"
    ORPHAN_CHILD = "orphan-child"
    STARVED_GPU = "starved-gpu"
    IDLE_PLACEMENT_GROUP = "idle-placement-group"
    IDLE_DEVICE_HOLDER = "idle-device-holder"
    STALE_REQUEST = "stale-request"
    FORGOTTEN_ACTOR = "forgotten-actor"
    UNSCHEDULABLE_REQUEST = "unschedulable-request"
    PINNED_ARGUMENTS = "pinned-arguments"

    @property
    def is_advice(self) -> bool:
        return self in _ADVICE


_ADVICE = {
    *(Kind.STARVED_GPU, Kind.IDLE_PLACEMENT_GROUP, Kind.IDLE_DEVICE_HOLDER, Kind.STALE_REQUEST),
    *(Kind.FORGOTTEN_ACTOR, Kind.UNSCHEDULABLE_REQUEST, Kind.PINNED_ARGUMENTS),
}

# Amounts of resources, by the kind of leak and the resource's name.
Credit = dict[tuple[Kind, str], float]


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
    """Why a leak is not reaped."""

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
    Hold.UNCONFIRMED: "Its proof was interrupted, as by a failed read or a restart. "
    "It goes on once it has been proven again.",
    Hold.NOT_ENABLED: "This kind is reaped only if you opt in: "
    "see reapUnresponsiveWorkers and reapOrphanChildren.",
    Hold.NO_GCS_ROW: "The GCS has no row for it, and that proves nothing. Check it by hand.",
    Hold.DEAD_IN_GCS: "The worker is dead already, and its pid may be another's. "
    "If the raylet keeps the lease, only a new raylet frees it, and that ends the node's work.",
    Hold.NO_RAYLET_KILL: "This Ray's raylet has no call that ends a silent worker. "
    "A newer Ray has one. The worker may only be behind a firewall, and in use.",
    Hold.OTHER_LANGUAGE: "Only Python workers are reaped. Check the process by hand.",
    Hold.WORKER_IN_USE: "The worker has run tasks or owns objects that a job may still need. "
    "Check the process by hand.",
    Hold.GRANT_IN_DOUBT: "A pending actor may own this lease, and the raylet's replies are not "
    "seen to reach the GCS. Killing the worker could hang that actor. Check the network between "
    "the head and this node, with large packets too.",
    Hold.UNLISTED: "The dump no longer lists the lease, and its counts leave doubt. "
    "It goes on once they do not, as when no worker is idle.",
    Hold.NO_RECORDED_DEATH: "No death that the raylet may have missed explains it. "
    "Its owner may be alive, so ask the job's team. Ending the worker would fail its task.",
    Hold.OWNER_SILENT: "A worker that may own the task does not answer, and may only be stopped "
    "or cut off. After five minutes, enforce ends the lease if its real owner is dead.",
    Hold.DETACHED_ACTOR_STARTING: "A dead worker made a detached actor, which this Ray would end "
    "too. It goes on once that actor's worker says that its constructor has ended.",
    Hold.WORK_INSIDE: "Work still runs inside the bundle, and a release would kill it.",
    Hold.GROUP_NOT_REMOVED: "The group lives on elsewhere, and Ray's call would be for all of it. "
    "The bundle is lost until the group or the node ends, and either would end work.",
    Hold.UNSUPPORTED_CALL: "This Ray lacks the call that cures it. "
    "Only a new raylet frees it, and that ends the node's work.",
    Hold.HOLDER_UNKNOWN: "Nothing is killed on the balance alone.",
    Hold.NODE_DRAINING: "The node is draining or shutting down, and the leak ends with it.",
    Hold.UNBOUNDED_SHUTDOWN: "The cluster lets a dead actor take for ever to shut down. "
    "Set a finite actor_graceful_shutdown_timeout_ms.",
    Hold.SURVIVED_SIGKILL: "It outlived SIGKILL, so it is stuck in the kernel. "
    "The node may need a reboot.",
    Hold.PAUSED: "Kills are paused. Remove the annotation leasereaper.dev/paused-until to go on.",
    Hold.DRY_RUN: "The operator has the Helm value dryRun, which forbids every kill. "
    "Ask its administrator.",
    Hold.MODE_OFF: "leasereaper.dev/mode is off, and --enforce overrides only audit.",
    Hold.BREAKER_OPEN: "Reaps in a row freed nothing, or one hit a live actor. "
    "Find out why, then reset the breaker.",
    Hold.BUDGET_SPENT: "The reaps of this minute are used up. It goes on by itself.",
    Hold.NOT_LEADER: "This replica is not the leader.",
    Hold.POLICY_UNKNOWN: "The mode could not be read just before the kill. It goes on once it can.",
    Hold.NOT_RECORDED: "A kill is recorded before it is sent, and the record could not be written. "
    "The log has the cause, unless the log itself cannot be written, as on a full disk.",
    Hold.HANDED_OVER: "The operator inspects this node again, and takes the leak over.",
    Hold.SHUTTING_DOWN: "The reaper is shutting down.",
}


@dataclass(frozen=True, slots=True)
class Grantees:
    """The pending actors that might own a lease. `checks/live_grant.py` updates it at each look."""

    ids: frozenset[str]
    # Every actor that waits for the node, for the check after a kill.
    waiting: Sequence[Actor]
    # Identifies the connection to the GCS under which the watch was started.
    session_started: float
    # The GCS's counters of the raylet's replies, since the lease was seen.
    watch: ReplyWatch | None = None
    # When it was shown that none of these actors still waits for the reply to this grant.
    ruled_out: float | None = None

    @property
    def may_own_the_lease(self) -> bool:
        return bool(self.ids) and self.ruled_out is None


@dataclass(frozen=True, slots=True, kw_only=True)
class Evidence:
    """What one look at a node shows against one subject."""

    kind: Kind
    # What it is about, unique on its node: a worker's or a group's id, or a pid and its start.
    subject: str
    # One sentence that an engineer can check by hand.
    reason: str
    # For how many seconds the same must show before it is believed.
    grace: float
    remedy: Remedy = field(default_factory=NoRemedy)
    # Set where the proof falls short of what the remedy needs.
    hold: Hold | None = None
    # A dump that is merely some seconds old would explain it, so it shows only on a later one.
    tentative: bool = False
    # The raylet's live balance bears the dump out, and stands in for a second dump.
    witnessed_live: bool = False
    # However long its grace has run, it does not end before this time.
    not_before: float = 0
    # Set for a lease that might be a live grant.
    grantees: Grantees | None = None
    # No line of the dump shows it. The same leak may have had another subject, or get one.
    unlisted: bool = False
    # What each ledger said.
    details: Mapping[str, object] = field(default_factory=dict)
    resources: Resources = field(default_factory=dict)
    worker_id: str | None = None
    pid: int | None = None
    class_name: str | None = None


@dataclass(frozen=True, slots=True)
class Finding:
    """Evidence, with what has come of it, as it is shown to people."""

    evidence: Evidence
    node: Node
    outcome: Outcome
    hold: Hold | None
    first_seen: float
    changed: float
    # Resources that came straight from a reaped lease, and so were not reclaimed after all.
    inherited: Credit = field(default_factory=dict)
    # The work that its resources would let start, and the time of the failover that left it.
    blocks: Sequence[Waiting] = ()
    failover: float | None = None

    @property
    def gist(self) -> tuple[Kind, Outcome, Hold | None]:
        """A finding has changed, for the log and for Events, when this has."""
        return self.evidence.kind, self.outcome, self.hold


@dataclass(frozen=True, slots=True)
class PendingKill:
    """A kill that a reaper has sent or is about to send, and whose result has not been seen."""

    finding: Finding
    reaper: str
    sent: bool
