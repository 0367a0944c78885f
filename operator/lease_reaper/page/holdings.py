"""Lists a cluster's holders with the states that the account gives them, one row for each."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from lease_reaper.account.holders import Allocation, Holder, NodeAllocation
from lease_reaper.account.states import GpuState, Portion, portions_of
from lease_reaper.model.waiting import Type, Waiting
from lease_reaper.page.view import anchor

# The order in which states need a person's attention.
URGENCY = (
    *(GpuState.LEAKED, GpuState.IDLE, GpuState.UNINSPECTED),
    *(GpuState.UNMEASURED, GpuState.BUSY, GpuState.FREE),
)


@dataclass(slots=True)
class Holding:
    """A holder with all its GPUs of one state. Only a placement group has several parts."""

    anchor: str
    state: GpuState
    amount: float = 0
    parts: list[tuple[NodeAllocation, Holder]] = field(default_factory=list)

    @property
    def holder(self) -> Holder:
        return self.parts[0][1]

    @property
    def name(self) -> str:
        return name_of(self.holder)

    @property
    def urgency(self) -> tuple[int, float, float]:
        """Sorts by state, then the largest first, and then the longest idle."""
        return URGENCY.index(self.state), -self.amount, -(self.holder.use.idle_seconds or 0)

    @property
    def inside(self) -> list[Holder]:
        return [each for _, part in self.parts for each in part.inside]

    @property
    def texts(self) -> Iterator[str | None]:
        """What a search looks at."""
        for node, part in self.parts:
            yield from (node.node.pod or node.node.address, node.node.worker_group)
            for each in (part, *part.inside):
                yield from (name_of(each), each.id, each.user, each.submission_id, each.job_id)

    def has_model(self, model: str) -> bool:
        return not model or any(model_name(x.node.gpu_model) == model for x, _ in self.parts)


def holdings_of(allocation: Allocation, cluster: str) -> list[Holding]:
    """The holdings of a cluster, with the most urgent first."""
    found: dict[object, Holding] = {}
    for node in allocation.nodes:
        for index, (state, amount, holder) in enumerate(_held_portions(node)):
            holder = holder or Holder(Type.UNACCOUNTED, "No holder found", amount)
            key = holder.id or (node.node.id, index), state
            if key not in found:
                # The anchor leaves out the state, so that an open row stays open when that changes.
                is_split = holder.type is Type.PLACEMENT_GROUP and state is GpuState.UNINSPECTED
                found[key] = Holding(anchor("holder", cluster, key[0], is_split), state)
            found[key].amount += amount
            found[key].parts.append((node, holder))
    return sorted(found.values(), key=lambda each: each.urgency)


def _held_portions(node: NodeAllocation) -> Iterator[Portion]:
    for portion in portions_of(node):
        if portion.state is GpuState.UNINSPECTED:
            # The account vouches for none of these, but they are all that is known of the node.
            holders = (each for each in node.holders if each.type is not Type.LEAK)
            yield from (Portion(portion.state, each.amount, each) for each in holders)
        elif portion.state is not GpuState.FREE:
            yield portion


def name_of(work: Holder | Waiting) -> str:
    if work.deployment:
        return "Serve " + "/".join(filter(None, (work.application, work.deployment)))
    return work.name or "(no name)"


def model_name(model: str | None) -> str:
    return model or "unknown"
