"""Defines the result of a manual reap, as it is stored in an Event's annotation."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field

from lease_reaper.reporting.documents import Document


class Result(BaseModel):
    """What an Event's annotation holds. Fields may be added, and never changed."""

    user: str
    # Events have their time in whole seconds. This orders those of one command.
    serial: int
    # A finding that is now `reaped` or `failed`.
    finding: Document | None = None
    reclaimed: dict[str, Annotated[float, Field(ge=0, le=1e18)]] = {}
    # A kill was sent, and its result was not seen.
    unverified: bool = False


@dataclass(frozen=True)
class Posted:
    """A result as the API server has stored it."""

    result: Result
    event_uid: str
    cluster_uid: str
    created: str
    message: str
