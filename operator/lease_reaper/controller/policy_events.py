"""Posts Events when a cluster's mode changes, or when an annotation is invalid or ignored."""

import logging

from lease_reaper.controller.events import EventRecorder
from lease_reaper.controller.policy import AnnotationPolicy
from lease_reaper.kube.objects import Cluster
from lease_reaper.model.policy import Mode

log = logging.getLogger(__name__)


class PolicyEvents:
    """Remembers what has been posted about one cluster's policy, and posts only the changes.

    Pass the mode from the stored report, so that a change between two leaders is posted too.
    """

    def __init__(self, source: AnnotationPolicy, recorder: EventRecorder, mode: str | None) -> None:
        self._source = source
        self._recorder = recorder
        self._mode = mode
        self._has_misleading_copy = False
        self._warnings: set[tuple[str, str]] = set()

    def post_changes(self, cluster: Cluster) -> None:
        if not self._source.is_known:
            return
        decision, mode = self._source.decision, self._source.policy.mode
        if self._mode not in (None, mode):
            message = (
                f"The mode is now {mode}, from {self._source.mode_source}. It was {self._mode}."
            )
            log.info("%s/%s: %s", *cluster.place, message)
            self._recorder.post(cluster, "ModeChanged", message, warning=False)
        warnings = {("AnnotationIgnored", each) for each in decision.ignored}
        if faults := "; ".join(decision.annotations.faults):
            warnings.add(("InvalidAnnotation", f"{faults}. Nothing is killed until that is fixed."))
        # KubeRay copied `audit` or `off` from the owner, which has since moved to `enforce`. A
        # person who sets the same value on the cluster changes nothing, and so stops no kills. That
        # deserves an Event, but not a Warning, since the copy itself is normal.
        has_misleading_copy = cluster.has_copied_stop and mode is Mode.ENFORCE
        if has_misleading_copy and not self._has_misleading_copy:
            message = (
                "The cluster's mode annotation is an old copy made by KubeRay, and is ignored. "
                f"To stop kills, annotate {decision.main}."
            )
            self._recorder.post(cluster, "AnnotationIgnored", message, warning=False)
        for reason, message in sorted(warnings - self._warnings):
            log.warning("%s/%s: %s", *cluster.place, message)
            self._recorder.post(cluster, reason, message)
        self._mode, self._warnings, self._has_misleading_copy = mode, warnings, has_misleading_copy
