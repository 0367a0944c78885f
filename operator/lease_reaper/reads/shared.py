"""Lets many callers share one slow read, without ever handing one an answer that is too old."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Generic, NamedTuple, TypeVar

from lease_reaper.model.errors import ReadError
from lease_reaper.runtime import clock

T = TypeVar("T")


class _Result(NamedTuple, Generic[T]):
    serial: int
    began: float
    value: T | ReadError


class SharedRead(Generic[T]):
    """One read with many callers. They share a failure too, or each would time out in turn."""

    def __init__(self, read: Callable[[], Awaitable[T]]) -> None:
        self._read = read
        self._lock = asyncio.Lock()
        self._begun = 0
        self._last: _Result[T] | None = None

    async def fresh(self) -> T:
        """The result of a read that began after this call did."""
        too_early = self._begun
        return await self._result(lambda last: last.serial > too_early)

    async def since(self, moment: float) -> T:
        """The result of a read that began after that moment, or else after this call."""
        too_early = self._begun
        return await self._result(lambda last: last.began > moment or last.serial > too_early)

    async def recent(self, age: float = math.inf) -> T:
        """The last result, if there is one of at most that age."""
        return await self._result(lambda last: clock.now() - last.began <= age)

    def forget(self) -> None:
        self._last = None

    async def _result(self, good_enough: Callable[[_Result[T]], bool]) -> T:
        last = self._last
        if not (last and good_enough(last)):
            async with self._lock:
                last = self._last
                if not (last and good_enough(last)):
                    last = self._last = await self._read_now()
        if isinstance(last.value, ReadError):
            raise last.value.without_traceback()
        return last.value

    async def _read_now(self) -> _Result[T]:
        self._begun += 1
        serial, began = self._begun, clock.now()
        try:
            return _Result(serial, began, await self._read())
        except ReadError as error:
            return _Result(serial, began, error.without_traceback())
