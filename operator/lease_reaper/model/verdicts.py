"""A check answers with one of four verdicts, so that "I could not tell" is never "no leak".

Only `Healthy` and `Gone` close a finding. `tracked_finding.py` says what each verdict does to one.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from lease_reaper.model.errors import ReadError
from lease_reaper.model.findings import Evidence


@dataclass(frozen=True, slots=True)
class Healthy:
    """The reads succeeded, and the subject is not this check's kind of finding."""


@dataclass(frozen=True, slots=True)
class Gone:
    """The subject no longer exists: its lease was released, or its process has ended."""

    # The reaper that Ray's record of the worker's death names, if it names one.
    reaped_by: str | None = None


@dataclass(frozen=True, slots=True)
class Leak:
    """The ledgers contradict each other now. It is believed once that has lasted for a grace."""

    evidence: Evidence


@dataclass(frozen=True, slots=True)
class Unknown:
    """A read failed, so nothing follows (safety rule 2)."""

    why: ReadError


Verdict = Healthy | Gone | Leak | Unknown

_PRECEDENCE = (Leak, Unknown, Gone, Healthy)


def combined(verdicts: Iterable[Verdict]) -> Verdict:
    """The verdict on a subject that several checks have judged. Of two leaks, the first counts.

    A leak stands on its own check's reads. Without one, a subject is clear only if all say so.
    """
    return min(verdicts, key=lambda verdict: _PRECEDENCE.index(type(verdict)))
