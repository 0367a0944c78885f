"""What to do with a proven claim."""

from dataclasses import dataclass
from enum import StrEnum

from lease_reaper.core.findings import Claim, Hold, Kind, Outcome


class Mode(StrEnum):
    AUDIT = "audit"
    ENFORCE = "enforce"
    OFF = "off"

    @classmethod
    def parse(cls, text: str) -> "Mode":
        word = text.strip().lower()
        try:
            return cls.AUDIT if word == "dry-run" else cls(word)
        except ValueError:
            raise ValueError("the modes are audit (or dry-run), enforce and off") from None


@dataclass(frozen=True)
class Policy:
    mode: Mode = Mode.AUDIT
    reap_unresponsive_workers: bool = False
    reap_orphan_children: bool = False
    # Holds every kill for now.
    hold: Hold | None = None


def decide(claim: Claim, policy: Policy, brake: Hold | None) -> tuple[Outcome, Hold | None] | None:
    """The outcome that leaves a proven claim alone, or None if it is to be reaped.

    The mode comes after all that the claim itself decides, so an audit shows what enforce would do.
    `brake` is the engine's own reason not to kill just now.
    """
    if claim.kind.is_advice:
        return Outcome.ADVICE, None
    if claim.hold:
        return Outcome.HELD, claim.hold
    opted_in = {
        Kind.UNRESPONSIVE_WORKER: policy.reap_unresponsive_workers,
        Kind.ORPHAN_CHILD: policy.reap_orphan_children,
    }
    if not opted_in.get(claim.kind, True):
        return Outcome.HELD, Hold.NOT_ENABLED
    if policy.mode is not Mode.ENFORCE:
        return Outcome.WOULD_REAP, None
    if hold := policy.hold or brake:
        return Outcome.HELD, hold
    return None
