"""Keeps advice on an unused holder away from one whose GPUs are measured to work.

An actor with no calls can work in a thread of its own. An empty placement group can reserve cards
for processes that Ray has not started. Only the operator measures the cards.
"""

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.idle_gpu import LatestAccount
from lease_reaper.model.use import UseState

# An operator that has just started, or has lost its account, has measured again by then.
_SECONDS_TO_MEASURE = 90


class MeasuredUse:
    """What the operator's latest account says of each holder. The commands have no account."""

    def __init__(self, latest_account: LatestAccount | None) -> None:
        self._latest_account = latest_account

    def is_busy(self, snapshot: NodeSnapshot, holder_id: str) -> bool:
        return self._state(snapshot, holder_id) is UseState.BUSY

    def seconds_to_wait(self, snapshot: NodeSnapshot, holder_id: str, at_most: float) -> float:
        """How long advice waits for a measurement. Some cards never give one, as with MIG."""
        is_awaited = self._latest_account and self._state(snapshot, holder_id) is UseState.UNKNOWN
        return min(_SECONDS_TO_MEASURE, at_most) if is_awaited else 0

    def _state(self, snapshot: NodeSnapshot, holder_id: str) -> UseState:
        account = self._latest_account() if self._latest_account else None
        here = (x for x in (account.nodes if account else ()) if x.node.id == snapshot.node.id)
        holders = (x for node in here for holder in node.holders for x in (holder, *holder.inside))
        return next((x.use.state for x in holders if x.id == holder_id), UseState.UNKNOWN)
