"""Detects a new GCS. It may keep the old cluster id, pid or head node, but not all three."""

from lease_reaper.model.facts import Gcs, Node


class GcsRestartDetector:
    """Reports each restart of the GCS once.

    A restart shows in two steps: the new GCS answers, and some seconds later its head registers.
    The scanner may reconnect in between, so this object outlives a connection.
    """

    def __init__(self) -> None:
        self._gcs: tuple[str, str] | None = None
        self._head: str | None = None
        # The next head to register belongs to the GCS that is known already.
        self._head_is_due = True

    @property
    def has_begun(self) -> bool:
        return self._gcs is not None

    def is_new_head(self, head: Node | None) -> bool:
        return head is not None and head.id != self._head

    def observe(self, gcs: Gcs, head: Node | None) -> bool:
        """Whether this is the first sign of a restart."""
        identity = gcs.cluster_id, gcs.pid
        restarted = self.has_begun and identity != self._gcs
        self._gcs = identity
        self._head_is_due |= restarted
        if head and self.is_new_head(head):
            restarted |= not self._head_is_due
            self._head, self._head_is_due = head.id, False
        return restarted
