"""Writes the log of the long-running commands to stderr, as one JSON object per line.

The lines that have an `event` are the audit trail, and are written at any log level.
"""

import json
import logging
from collections.abc import Callable, Mapping

from lease_reaper.model.outcomes import Outcome
from lease_reaper.runtime import streams
from lease_reaper.scanner import events
from lease_reaper.scanner.finding import PendingKill, WrongKill
from lease_reaper.scanner.reap import Journal
from lease_reaper.views.documents import Document, finding_document, timestamp, total
from lease_reaper.views.sentences import sentence

_audit = logging.getLogger("lease_reaper.audit")
_EVENT_NAMES = {
    events.FindingChanged: "finding",
    events.FindingCleared: "cleared",
    events.FindingUnwatched: "unwatched",
    events.KillPending: "kill-pending",
    events.KillSent: "kill",
    events.KillRefused: "kill-refused",
    events.KillUnverified: "kill-unverified",
    events.Reclaimed: "reclaimed",
    events.GcsRestarted: "gcs-restarted",
    events.BreakerOpened: "breaker-opened",
    events.NotInspected: "not-inspected",
    events.AdviceMissing: "advice-missing",
}
_WARNINGS = (events.KillRefused, events.KillUnverified, events.BreakerOpened, events.NotInspected)


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON. Names are escaped, so no name can forge a line."""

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
    # The level applies only to our own loggers. At debug level, libraries print their requests,
    # which include Secrets.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("lease_reaper").setLevel(level.upper())
    # The audit trail is kept at any level.
    _audit.setLevel(logging.INFO)


def audit_trail(
    context: Mapping[str, object], is_starting: Callable[[], bool] = lambda: False
) -> events.Listener:
    """Return a listener that logs each event, with `context` to say which cluster it is about.

    While `is_starting` says that Ray is starting, a failure to inspect it is expected, and is not
    logged as a warning.
    """

    def write(event: events.Event) -> None:
        fields = {"event": _EVENT_NAMES[type(event)], **context, **_details(event)}
        is_expected = isinstance(event, events.NotInspected) and is_starting()
        level = logging.WARNING if is_warning(event) and not is_expected else logging.INFO
        _audit.log(level, "%s", sentence(event), extra={"fields": fields})

    return write


def manual_reap(context: Mapping[str, object], user: str, message: str) -> None:
    """Write the operator's audit line for a result that a person's own command has reported."""
    _audit.info("%s", message, extra={"fields": {"event": "manual-reap", **context, "user": user}})


def journal(write_to_stderr: events.Listener) -> Journal:
    """Return the journal of a reaper whose only record is stderr.

    If the line that announces a kill cannot be written, the kill is not sent.
    """

    async def record(kill: PendingKill) -> bool:
        write_to_stderr(events.KillPending(kill.finding))
        return streams.stderr_fault() is None

    return record


def why_not_writable() -> str | None:
    """Return why the log cannot be written, or None. The health probes call this.

    Only a write can show that a full disk has room again, so after a failure this tries a write.
    """
    if streams.stderr_fault():
        _audit.warning("The log could not be written for a while, so some lines are missing.")
    fault = streams.stderr_fault()
    return f"The log cannot be written: {fault}." if fault else None


def is_warning(event: events.Event) -> bool:
    if isinstance(event, events.FindingChanged):
        return event.finding.outcome.is_leaking or event.finding.outcome is Outcome.ADVICE
    if isinstance(event, events.FindingCleared):
        return event.finding.was_wrongly_proven
    if isinstance(event, events.FindingUnwatched):
        return event.finding.outcome.is_leaking and not event.handed_over
    return isinstance(event, _WARNINGS)


def _details(event: events.Event) -> Document:
    match event:
        case events.FindingChanged(finding, previous):
            return {"previous_outcome": previous, "finding": finding_document(finding)}
        case events.FindingCleared() | events.FindingUnwatched() | events.KillPending():
            return {"finding": finding_document(event.finding)}
        case events.KillSent() | events.KillRefused() | events.KillUnverified():
            return {"finding": finding_document(event.finding)}
        case events.BreakerOpened(WrongKill(finding, actor)):
            return {"finding": finding_document(finding), "harmed_actor_id": actor.id}
        case events.Reclaimed(resources):
            return {"resources": total(resources)}
        case events.NotInspected(node, error):
            return {"reason": error.cause, "node_id": node.id if node else None}
        case events.AdviceMissing(error):
            return {"reason": error.cause}
    return {}
