"""The four verdicts that a kind can give, and the evidence that comes with `Leak`.

There are four so that "I could not tell" is never mistaken for "no leak". Only `Healthy` and `Gone`
close a finding. `scanner/tracker.py` says what each verdict does to a finding.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lease_reaper.model.errors import ReadError
from lease_reaper.model.facts import Actor
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.replies import ReplyWatch
from lease_reaper.model.resources import Resources
from lease_reaper.remedies.remedy import NoRemedy, Remedy


@dataclass(frozen=True, slots=True)
class PendingActors:
    """The pending actors that might own a lease. `live_grant.py` updates this at each check."""

    ids: frozenset[str]
    # Every actor that waits for the node, for the wrong-kill check.
    waiting: Sequence[Actor]
    # Identifies the connection to the GCS under which `watch` was started.
    session_started: float
    # The GCS's counters of the raylet's replies, since the lease was first seen.
    watch: ReplyWatch | None = None
    # When it was shown that none of these actors still waits for the reply to this grant.
    ruled_out: float | None = None

    @property
    def may_own_the_lease(self) -> bool:
        return bool(self.ids) and self.ruled_out is None


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What one snapshot of a node shows against one subject."""

    # A sentence that an engineer can check by hand.
    reason: str
    # The grace period: for how many seconds the leak must be seen before it is believed.
    grace: float
    remedy: Remedy[Any] = field(default_factory=NoRemedy)
    # Set if the proof is too weak for the remedy. The leak is then reported, and not killed.
    hold: Hold | None = None

    # For people and programs: what is lost, who has it, and what each source said.
    resources: Resources = field(default_factory=dict)
    worker_id: str | None = None
    pid: int | None = None
    class_name: str | None = None
    details: Mapping[str, object] = field(default_factory=dict)

    # The dump's age alone could explain it, so it is reported only if a later dump shows it too.
    tentative: bool = False
    # The raylet's live figures confirm the dump, so no second dump is needed.
    raylet_confirms: bool = False
    # The grace period does not end before this time, however long it has run.
    not_before: float = 0
    # No line of the dump shows the leak, so it may have had another subject, or may get one.
    unlisted: bool = False
    # Set for a lease that might be a live grant.
    pending_actors: PendingActors | None = None
    # How many tasks the lease's worker had started, if it answered.
    tasks_run: int | None = None

    @property
    def job_id(self) -> str | None:
        """The job that the finding is about, if `details` names it, its actor or its group."""
        # The id of an actor or a placement group ends with the id of its job.
        ids = (self.details.get(key) for key in ("job_id", "actor_id", "placement_group_id"))
        return next((each[-8:] for each in ids if each and isinstance(each, str)), None)


@dataclass(frozen=True, slots=True)
class Healthy:
    """The reads succeeded, and the subject is not this kind of finding."""


@dataclass(frozen=True, slots=True)
class Gone:
    """The subject no longer exists: its lease was released, or its process has ended."""

    # The reaper that Ray's record of the worker's death names, if it names one.
    reaped_by: str | None = None
    # Whether the GCS has recorded the worker's death.
    has_exited: bool = False


@dataclass(frozen=True, slots=True)
class Leak:
    """Ray's sources contradict each other now. That is believed once it outlasts a grace period."""

    evidence: Evidence


@dataclass(frozen=True, slots=True)
class Unknown:
    """A read failed, so nothing can be concluded (safety rule 2)."""

    why: ReadError


Verdict = Healthy | Gone | Leak | Unknown
