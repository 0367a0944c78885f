"""Says how a finding has ended, from the verdict that closes it. No kill depends on this."""

from lease_reaper.kinds.kind import Kind, Scope
from lease_reaper.kinds.verdicts import Evidence, Gone, Healthy
from lease_reaper.model.endings import Ending


def ending_of(kind: Kind, evidence: Evidence, verdict: Healthy | Gone) -> Ending:
    if isinstance(verdict, Healthy):
        # The kinds that judge a lease all say `Healthy` only if its worker is at work. Other kinds
        # say it for weaker reasons too, as when a process has closed its device.
        is_a_lease = kind.scope is Scope.NODE and evidence.worker_id and not kind.is_advice
        return Ending.HEALTHY if is_a_lease else Ending.WENT_AWAY
    if verdict.reaped_by:
        return Ending.REAPED
    return Ending.WORKER_GONE if verdict.has_exited else Ending.WENT_AWAY
