"""The open cases of one node, and what has come of its kills (safety rule 7)."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lease_reaper.core.case import Case
from lease_reaper.core.facts import Dump
from lease_reaper.core.findings import Claim, Credit

# A failed kill is not retried. After this long the leak may be proven afresh.
COOL_OFF = 300
# On a node that is always starting workers, freed resources are not kept in doubt for ever.
HANDOVER = 60


@dataclass(frozen=True)
class Inspection:
    """What one look at a node shows."""

    claims: Sequence[Claim] = ()
    # The subjects that still exist, and those that are in rightful use.
    present: frozenset[str] = frozenset()
    healthy: frozenset[str] = frozenset()

    def __add__(self, other: "Inspection") -> "Inspection":
        return Inspection(
            [*self.claims, *other.claims],
            self.present | other.present,
            self.healthy | other.healthy,
        )


@dataclass
class Review:
    reaped: list[Case] = field(default_factory=list)
    failed: list[Case] = field(default_factory=list)
    cleared: list[Case] = field(default_factory=list)
    reclaimed: Credit = field(default_factory=dict)


class Docket:
    def __init__(self) -> None:
        self.cases: dict[str, Case] = {}
        # Freed by a reap, but perhaps on the way to the next stale request.
        self.freed: Credit = {}
        self._last_reap = 0.0

    def review(self, inspection: Inspection, dump: Dump, now: float) -> Review:
        review = Review()
        claims = {claim.subject: claim for claim in inspection.claims}
        for subject, case in list(self.cases.items()):
            if case.killed is not None or case.failed is not None:
                self._follow_up(case, inspection, dump, now, review)
            elif subject not in claims:
                review.cleared.append(self.dismiss(case))

        for subject, claim in claims.items():
            if subject not in self.cases:
                self.cases[subject] = self._open(claim, now)
            case = self.cases[subject]
            if case.killed is None and case.failed is None:
                case.see(claim, dump, now)

        # The raylet hands freed resources on at once, so an heir is either listed or starting.
        if not dump.starting or now - self._last_reap > HANDOVER:
            review.reclaimed, self.freed = self.freed, {}
        return review

    def dismiss(self, case: Case) -> Case:
        """Close a case that was no leak, or ended by itself. What it inherited is free again."""
        self._free(case.inherited)
        return self.cases.pop(case.claim.subject)

    def restart_clocks(self) -> None:
        for case in self.cases.values():
            case.restart_clock()

    def _follow_up(
        self, case: Case, inspection: Inspection, dump: Dump, now: float, review: Review
    ) -> None:
        claim = case.claim
        gone = claim.subject not in inspection.present
        if claim.subject in inspection.healthy or (gone and case.failed is not None):
            review.cleared.append(self.dismiss(case))
        elif gone:
            review.reaped.append(self.cases.pop(claim.subject))
            self._free({(claim.kind, name): amount for name, amount in claim.resources.items()})
            self._last_reap = now
        elif case.killed is not None and dump.written > case.killed + claim.kill_takes:
            case.killed, case.failed = None, now
            case.restart_clock()
            review.failed.append(case)
        elif case.failed is not None and now > case.failed + COOL_OFF:
            case.failed = None

    def _open(self, claim: Claim, now: float) -> Case:
        case = Case(claim, now)
        wanted = {} if claim.kind.is_advice else dict(claim.resources)
        for (kind, name), amount in list(self.freed.items()):
            if taken := min(amount, wanted.get(name, 0)):
                case.inherited[kind, name] = taken
                wanted[name] -= taken
                self._free({(kind, name): -taken})
        return case

    def _free(self, credit: Credit) -> None:
        for key, amount in credit.items():
            if total := round(self.freed.pop(key, 0) + amount, 4):
                self.freed[key] = total
