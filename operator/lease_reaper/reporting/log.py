"""The log of the long-running commands: one JSON object a line, on stderr."""

import json
import logging
from collections.abc import Mapping

from lease_reaper.core.findings import Outcome
from lease_reaper.engine import events
from lease_reaper.reporting.documents import Document, finding_document, timestamp, total
from lease_reaper.reporting.sentences import sentence

_audit = logging.getLogger("lease_reaper.audit")
_NAMES = {
    events.FindingChanged: "finding",
    events.FindingCleared: "cleared",
    events.KillSent: "kill",
    events.KillUnverified: "kill-unverified",
    events.Reclaimed: "reclaimed",
    events.GcsRestarted: "gcs-restarted",
    events.BreakerOpened: "breaker-opened",
    events.NotInspected: "not-inspected",
}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": timestamp(record.created),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    # The level is for our own lines alone. At debug, libraries print requests, Secrets included.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("lease_reaper").setLevel(level.upper())
    # The audit trail is kept at any level.
    _audit.setLevel(logging.INFO)


def audit_trail(context: Mapping[str, object]) -> events.Listener:
    """A listener that logs each event, with `context` to say which cluster it is about."""

    def write(event: events.Event) -> None:
        fields = {"event": _NAMES[type(event)], **context, **_details(event)}
        level = logging.WARNING if is_warning(event) else logging.INFO
        _audit.log(level, "%s", sentence(event), extra={"fields": fields})

    return write


def is_warning(event: events.Event) -> bool:
    if isinstance(event, events.FindingChanged):
        return event.finding.outcome.is_leaking or event.finding.outcome is Outcome.ADVICE
    return isinstance(event, events.KillUnverified | events.BreakerOpened | events.NotInspected)


def _details(event: events.Event) -> Document:
    match event:
        case events.FindingChanged(finding, previous):
            return {"previous_outcome": previous, "finding": finding_document(finding)}
        case events.FindingCleared() | events.KillSent() | events.KillUnverified():
            return {"finding": finding_document(event.finding)}
        case events.Reclaimed(resources):
            return {"resources": total(resources)}
        case events.NotInspected(node, error):
            return {"reason": error.cause, "node_id": node.id if node else None}
    return {}
