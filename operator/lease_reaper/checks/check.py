"""Says what every check provides. `scanner/node.py` runs the checks and combines their verdicts."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from lease_reaper.model.findings import Evidence, Kind
from lease_reaper.model.resources import Resources, added
from lease_reaper.model.verdicts import Verdict
from lease_reaper.model.waiting import Waiting, WaitingWork
from lease_reaper.reads.look import Look


class Check(ABC):
    """Finds one kind. It lets a ReadError escape, and that becomes the verdict `Unknown`."""

    kind: ClassVar[Kind]
    # Whether work can wait for what its findings hold. If not, nobody is asked.
    can_block: ClassVar[bool] = True

    @abstractmethod
    async def subjects(self, look: Look) -> Iterable[str]:
        """What is worth judging on this node. The subjects of its open findings are added."""

    @abstractmethod
    async def judge(self, look: Look, subject: str) -> Verdict:
        """The last check before a kill calls this too, with a look that has nothing cached."""

    def blocks(self, look: Look, evidence: Evidence, waiting: WaitingWork) -> tuple[Waiting, ...]:
        """The work that its cure would let start, together with that of the node's other leaks."""

        def held(each: Evidence) -> Resources:
            # The lease itself says whether that is inside a bundle.
            return (look.leases.get(each.subject) or each).resources

        leaks = (x for x in look.findings.values() if not x.kind.is_advice)
        others = added(held(x) for x in leaks if x.subject != evidence.subject)
        return waiting.blocked_by(held(evidence), look.dump.free, others)

    async def is_delegated(self, look: Look, subject: str) -> bool:
        """Whether a sidecar leaves this subject to the operator."""
        return self.kind in look.delegated
