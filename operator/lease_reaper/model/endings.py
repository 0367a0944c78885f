"""The ways in which a leak can end. Each value says only what was observed.

These values appear in JSON and stored reports. New ones may be added, but none may change.
"""

from enum import StrEnum


class Ending(StrEnum):
    """How a leak ended, with the endings that say most about it first."""

    HEALTHY = "healthy"
    STILL_LEAKING = "still-leaking"
    REAPED_BY_A_PERSON = "reaped-by-a-person"
    REAPED = "reaped"
    WORKER_GONE = "worker-gone"
    NODE_GONE = "node-gone"
    CLUSTER_GONE = "cluster-gone"
    WENT_AWAY = "went-away"
    UNWATCHED = "unwatched"
    UNKNOWN = "unknown"

    @property
    def phrase(self) -> str:
        """A few words for a table's cell, or for the end of a sentence."""
        return _PHRASES[self]


_PHRASES = {
    Ending.HEALTHY: "turned out to be healthy",
    Ending.STILL_LEAKING: "still leaking",
    Ending.REAPED_BY_A_PERSON: "reaped by a person",
    Ending.REAPED: "reaped",
    Ending.WORKER_GONE: "its worker exited",
    Ending.NODE_GONE: "its node went away",
    Ending.CLUSTER_GONE: "its cluster was deleted",
    Ending.WENT_AWAY: "went away, cause not seen",
    Ending.UNWATCHED: "no longer watched",
    Ending.UNKNOWN: "ending not seen",
}
