"""Tells people, in Events, when a cluster's mode changes or an annotation does not do its job."""

import logging

from lease_reaper.controller.events import EventRecorder
from lease_reaper.controller.policy import AnnotationPolicy
from lease_reaper.kube.objects import Cluster
from lease_reaper.model.policy import Mode

log = logging.getLogger(__name__)


class PolicyNews:
    """`mode` is the one that the stored report has, so a change between two leaders is told too."""

    def __init__(self, source: AnnotationPolicy, recorder: EventRecorder, mode: str | None) -> None:
        self._source = source
        self._recorder = recorder
        self._mode = mode
        self._misleads = False
        self._warnings: set[tuple[str, str]] = set()

    def tell(self, cluster: Cluster) -> None:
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
            warnings.add(
                ("InvalidAnnotation", f"{faults}. Nothing is killed until that is mended.")
            )
        # Annotating the cluster with what the copy says already would change nothing, and so stop
        # nothing. The copy is no fault, though, and this is no Warning.
        misleads = cluster.has_copied_stop and mode is Mode.ENFORCE
        if misleads and not self._misleads:
            message = (
                f"The mode in its own annotations is KubeRay's old copy, and is ignored. "
                f"To stop kills, annotate {decision.main}."
            )
            self._recorder.post(cluster, "AnnotationIgnored", message, warning=False)
        for reason, message in sorted(warnings - self._warnings):
            log.warning("%s/%s: %s", *cluster.place, message)
            self._recorder.post(cluster, reason, message)
        self._mode, self._warnings, self._misleads = mode, warnings, misleads
