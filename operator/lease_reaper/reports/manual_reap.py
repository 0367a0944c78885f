"""Defines the result of a manual reap, as it is stored in an Event's annotation."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field

from lease_reaper.views.documents import Document


class Result(BaseModel):
    """The JSON in the Event's annotation. Fields may be added, but never changed or removed."""

    user: str
    # Orders the results of one command, since an Event's time is only in whole seconds.
    serial: int
    # A finding whose outcome has become `reaped` or `failed`.
    finding: Document | None = None
    reclaimed: dict[str, Annotated[float, Field(ge=0, le=1e18)]] = {}
    # True if a kill was sent, but the command did not see its result.
    unverified: bool = False


@dataclass(frozen=True)
class Posted:
    """A result, together with the details of the Event that carries it."""

    result: Result
    event_uid: str
    cluster_uid: str
    created: str
    message: str
