"""A policy is what a reaper may do in one cluster, and a source is where it learns that.

The CLI has its flags, the operator reads annotations, and a sidecar asks the operator.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from lease_reaper.model.outcomes import Hold


class Mode(StrEnum):
    """Whether to report leaks, to reap them, or to leave the cluster alone."""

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
    """What a reaper may do in one cluster. The default kills nothing (safety rule 1)."""

    mode: Mode = Mode.AUDIT
    reap_unresponsive_workers: bool = False
    reap_orphan_children: bool = False
    # If set, every kill is held for this reason.
    hold: Hold | None = None
    # The names of the kinds that a sidecar leaves to the operator.
    delegated: frozenset[str] = frozenset()
    # Why the mode is audit, if that is only because the source has not answered.
    audits_because: str | None = None


class PolicySource(Protocol):
    """Says what is allowed in one cluster."""

    @property
    def policy(self) -> Policy:
        """The policy now. It is read once more right before each kill."""

    async def refresh(self) -> None:
        """Ask the source again. If that fails, `policy` must allow no kill."""


@dataclass(frozen=True)
class StaticPolicy:
    """The policy of `scan` and `watch`."""

    policy: Policy

    async def refresh(self) -> None:
        """Flags do not change."""
