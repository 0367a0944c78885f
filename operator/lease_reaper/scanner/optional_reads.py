"""Makes the reads that the rest of an answer can do without."""

from collections.abc import Awaitable
from typing import TypeVar

from lease_reaper.model.errors import ReadError

T = TypeVar("T")


class OptionalReads:
    """Gives a fallback in place of a failed read, and keeps the error so that it is reported."""

    def __init__(self) -> None:
        self.errors: list[ReadError] = []

    async def __call__(self, read: Awaitable[T], fallback: T) -> T:
        try:
            return await read
        except ReadError as error:
            self.errors.append(error.without_traceback())
            return fallback
