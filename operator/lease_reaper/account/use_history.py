"""Remembers what the GPUs of one cluster have done lately. `use.py` judges the holders from it.

All times are on this process's clock. A sample counts from when it arrived, so no node's clock
matters, and any delay on the way shows as a gap.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from lease_reaper.account.holders import Holder, NodeAllocation
from lease_reaper.model.facts import NodeStats, WorkerStats
from lease_reaper.model.use import Card
from lease_reaper.model.waiting import Type

# An agent sends a sample every five seconds. A longer silence than this is a gap.
LONGEST_GAP_SECONDS = 20
_NOT_MEASURED = b"\xff"
# `--num-gpus` can claim any number, and no machine has more cards than this.
_MOST_CARDS_OF_A_NODE = 64


@dataclass(frozen=True, slots=True)
class Calls:
    """For how long a holder's workers on one node have started no task and no method call."""

    # A hash of the holder's devices, and of its workers with their counts of tasks.
    digest: int
    same_since: float
    read_at: float
    is_running: bool


class NodeHistory:
    """The recent samples of one node's cards, and the call counters of its holders."""

    def __init__(self) -> None:
        # The latest sample, in the order of the cards' numbers.
        self.cards: Sequence[Card] = ()
        # For each card: since when it has read 0% with no gap, or None if it does not read 0%.
        self.zero_since: list[float | None] = []
        # By the holder's id. It has only the holders whose cards read 0%.
        self.calls: dict[str | None, Calls] = {}
        self.has_current_calls = False
        # By card: since when no account has shown a holder for it.
        self.free_since: dict[int, float] = {}
        # The window's samples: their times, and one byte for each card of each sample.
        self._times = array("d")
        self._percents = bytearray()

    @property
    def sampled_at(self) -> float | None:
        return self._times[-1] if self._times else None

    def is_current(self, now: float) -> bool:
        return bool(self._times) and now - self._times[-1] <= LONGEST_GAP_SECONDS

    def add_sample(self, cards: Sequence[Card], now: float, window: float) -> None:
        cards = sorted(cards, key=lambda card: card.number)
        is_same_set = [x.number for x in cards] == [x.number for x in self.cards]
        keep_from = bisect_left(self._times, now - window) if is_same_set else len(self._times)
        follows_on = is_same_set and self.is_current(now)
        del self._times[:keep_from], self._percents[: keep_from * len(self.cards)]

        def zero_since(at: int, card: Card) -> float | None:
            if card.utilization != 0:
                return None
            # A change in the memory in use shows work that fell between two samples.
            is_unchanged = follows_on and card.memory_mib == self.cards[at].memory_mib
            since = self.zero_since[at] if is_unchanged else None
            return now if since is None else since

        self.zero_since = [zero_since(at, card) for at, card in enumerate(cards)]
        self.cards = cards
        self._times.append(now)
        self._percents.extend(
            _NOT_MEASURED[0] if x.utilization is None else x.utilization for x in cards
        )

    def percents(self, card: int, since: float) -> bytearray:
        """The card's readings from a time on, without those that the driver did not give."""
        first = bisect_left(self._times, since) * len(self.cards) + card
        return self._percents[first :: len(self.cards)].replace(_NOT_MEASURED, b"")

    def reads_zero(self, holder: Holder) -> bool:
        """Whether the holder's cards are known, and all read 0% in the latest sample."""
        return bool(holder.devices) and all(
            0 <= x < len(self.cards) and self.zero_since[x] is not None for x in holder.devices
        )

    def note_free_cards(self, account: NodeAllocation, now: float) -> None:
        held = {x for holder in account.holders for x in holder.devices}
        # If it is not known which cards some holder has, then no card is known to be free.
        is_clear = all(x.devices for x in account.holders)
        is_clear &= not (account.error or account.unaccounted)
        slots = min(int(account.total), _MOST_CARDS_OF_A_NODE)
        free = (x for x in range(slots) if is_clear and x not in held)
        self.free_since = {x: self.free_since.get(x, now) for x in free}

    def note_calls(self, holders: Sequence[Holder], stats: NodeStats, now: float) -> None:
        """Compare the counters of each holder whose cards read 0% with its last ones."""
        earlier, self.calls, self.has_current_calls = self.calls, {}, True
        for holder in filter(self.reads_zero, holders):
            workers = list(_workers_of(holder, stats))
            # Only a placement group can have no worker. A silent worker may be one of its own.
            if not stats.silent if holder.type is Type.PLACEMENT_GROUP else workers:
                counts = frozenset((x.id, x.tasks_run) for x in workers)
                digest, last = hash((tuple(holder.devices), counts)), earlier.get(holder.id)
                since = last.same_since if last and last.digest == digest else now
                is_running = any(x.tasks_running for x in workers)
                self.calls[holder.id] = Calls(digest, since, now, is_running)


def _workers_of(holder: Holder, stats: NodeStats) -> Iterator[WorkerStats]:
    """The workers whose calls can use a holder's cards.

    An actor with no GPU of its own can use the cards of its placement group. And a worker names its
    placement group only while it runs a task, so the job's workers for tasks all count.
    """
    inside = {each.id for each in holder.inside}
    is_a_group = holder.type is Type.PLACEMENT_GROUP
    for worker in stats.workers.values():
        is_for_tasks = worker.runs_tasks and not worker.actor_id
        if (
            (holder.id and holder.id in (worker.id, worker.actor_id, worker.group_id))
            or (worker.actor_id or worker.id) in inside
            or (is_a_group and is_for_tasks and worker.job_id == holder.job_id)
        ):
            yield worker


@dataclass
class History:
    """The histories of a cluster's nodes, by node id."""

    # The seconds over which a holder is judged.
    window: float
    nodes: dict[str, NodeHistory] = field(default_factory=dict)
    # Why the samples cannot be read at present, if they cannot.
    failure: str | None = None
