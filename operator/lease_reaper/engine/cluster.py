"""Follows one cluster from GCS to GCS."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence

from lease_reaper.core.errors import Cause, ReadError
from lease_reaper.core.findings import Credit, Kind
from lease_reaper.core.limits import Breaker
from lease_reaper.core.resources import plain
from lease_reaper.core.succession import Succession
from lease_reaper.engine import clock
from lease_reaper.engine.advice import Adviser
from lease_reaper.engine.events import GcsRestarted, Listener, NotInspected
from lease_reaper.engine.leases import LeaseInspector
from lease_reaper.engine.node import NodeWatch, is_leaking
from lease_reaper.engine.ports import Connect, Dormant, Inspector, Warden
from lease_reaper.engine.reaper import Reaper, is_shown
from lease_reaper.engine.session import Session
from lease_reaper.engine.status import Status, Tally
from lease_reaper.engine.tuning import Tuning

log = logging.getLogger(__name__)

Inspectors = Callable[[Session], Sequence[Inspector]]

# A GCS that is away may be back at any moment. A wrong token takes a person to mend.
_RETRY_SOON = 1
_RETRY_LATER = 15
_SURVEY_PAUSE = 2
# A new GCS answers before its head and the other raylets have registered.
_SETTLING = 30
# One dump and a kill, within the 30 s that Kubernetes allows a pod to stop.
_LAST_VERIFICATION = 20


class _Reconnect(Exception):
    pass


def remote_inspectors(session: Session) -> Sequence[Inspector]:
    """What can be seen from outside a node."""
    return [LeaseInspector(session), Adviser(session)]


REMOTE_KINDS = LeaseInspector.kinds | Adviser.kinds


class ClusterWatch:
    def __init__(
        self,
        connect: Connect,
        warden: Warden,
        tuning: Tuning,
        listeners: Sequence[Listener] = (),
        inspectors: Inspectors = remote_inspectors,
        kinds: frozenset[Kind] = REMOTE_KINDS,
    ) -> None:
        self._connect = connect
        self._tuning = tuning
        self._inspectors = inspectors
        self._reaper = Reaper(warden, tuning, Tally(kinds), listeners)
        self._nodes: dict[str, NodeWatch] = {}
        self._error: ReadError | None = None
        self._dormant: str | None = None
        self._succession = Succession()
        self._prompted = asyncio.Event()
        self._reconnect = False
        self._task: asyncio.Task[None] | None = None
        self._stopped: asyncio.Task[None] | None = None

    @property
    def breaker(self) -> Breaker:
        return self._reaper.breaker

    def start(self, *, once: bool = False) -> asyncio.Task[None]:
        """Watch until `stop`. With `once` the task ends when the first findings are settled."""
        self._task = asyncio.create_task(self._run(once))
        return self._task

    def prompt(self, *, reconnect: bool = False) -> None:
        """The nodes may have changed or, with `reconnect`, the way to the GCS has."""
        self._reconnect |= reconnect
        self._prompted.set()

    def reset_breaker(self) -> None:
        """Nothing is replayed: each leak that was held has to be proven again."""
        self.breaker.reset()
        for watch in self._nodes.values():
            watch.docket.restart_clocks()

    def stop(self) -> asyncio.Future[None]:
        """Safety rule 10. From this call on no kill starts. It may be called again."""
        self._reaper.stopping = True
        self._stopped = self._stopped or asyncio.create_task(self._stop())
        return asyncio.shield(self._stopped)

    def status(self) -> Status:
        cases = [case for watch in self._nodes.values() for case in watch.docket.cases.values()]
        leaked: Credit = defaultdict(float)
        for case in filter(is_leaking, cases):
            for name, amount in case.claim.resources.items():
                leaked[case.claim.kind, name] += amount
        tally = self._reaper.tally
        current = [case.finding for case in cases if case.finding and is_shown(case.finding)]
        return Status(
            policy=self._reaper.warden.policy,
            error=self._error,
            dormant=self._dormant,
            nodes=[watch.status for watch in self._nodes.values()],
            findings=[*tally.recently_reaped(clock.now()), *current],
            leaked=leaked,
            breaker_open=self.breaker.is_open,
            tally=tally,
        )

    async def _stop(self) -> None:
        if self._task:
            deadline = clock.now() + _LAST_VERIFICATION
            while not self._task.done() and clock.now() < deadline and self._has_kills_under_way:
                await asyncio.wait([self._task], timeout=0.25)
            self._task.cancel()
            await asyncio.wait([self._task])
        for watch in self._nodes.values():
            watch.close()

    @property
    def _has_kills_under_way(self) -> bool:
        """And a chance of seeing what comes of them."""
        return not self._error and any(watch.kills_under_way for watch in self._nodes.values())

    async def _run(self, once: bool) -> None:
        while True:
            self._prompted.clear()
            self._reconnect = False
            try:
                async with self._connect() as ray:
                    await self._serve(Session(ray, self._tuning), once)
                return
            except Exception as error:
                pause = self._lose_gcs(error)
            if once:
                return
            await asyncio.sleep(_RETRY_SOON)
            await clock.wait(self._prompted, pause - _RETRY_SOON)

    def _lose_gcs(self, error: Exception) -> float:
        """Record why a session ended. Returns how long to wait before the next."""
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        for watch in self._nodes.values():
            watch.lose_sight()
        if isinstance(error, _Reconnect):
            return _RETRY_SOON
        if isinstance(error, Dormant):
            self._error, self._dormant = None, str(error)
            while self._nodes:
                self._nodes.popitem()[1].close()
            return _RETRY_LATER
        if not isinstance(error, ReadError):
            log.error("Could not inspect the cluster", exc_info=error)
            error = ReadError(Cause.INTERNAL, f"{error!r}. Please report this as a bug.")
        self._reaper.tally.errors[error.cause] += 1
        if not self._error or self._error.cause is not error.cause:
            self._reaper.emit(NotInspected(None, error))
        self._error, self._dormant = error.bare(), None
        passing = error.cause in (Cause.UNREACHABLE, Cause.NO_PROCESSES)
        return _RETRY_SOON if passing else _RETRY_LATER

    async def _serve(self, session: Session, once: bool) -> None:
        inspectors = self._inspectors(session)
        running: dict[str, asyncio.Task[None]] = {}
        settling = session.started + (_SETTLING if self._succession.has_begun else 0)

        async with asyncio.TaskGroup() as tasks:

            async def survey() -> None:
                await self._read_nodes(session)
                for gone in running.keys() - self._nodes.keys():
                    running.pop(gone).cancel()
                for node_id, watch in self._nodes.items():
                    if node_id not in running:
                        watch.looked.clear()
                        looking = watch.run(session, inspectors, once=once)
                        running[node_id] = tasks.create_task(looking)

            async def sweep() -> None:
                began = clock.now()
                for inspector in inspectors:
                    await inspector.prepare()
                await survey()
                await self._look_at_every_node(began)

            async def sweep_for_ever() -> None:
                while True:
                    await sweep()
                    await asyncio.sleep(self._tuning.sweep_interval)

            lifeline = tasks.create_task(session.ray.until_broken())
            if once:
                await sweep()
                await asyncio.gather(*running.values())
                lifeline.cancel()
                return
            tasks.create_task(sweep_for_ever())
            while True:
                await asyncio.sleep(_SURVEY_PAUSE)
                if not self._nodes:
                    settling = clock.now() + _SETTLING
                if clock.now() > settling:
                    await self._prompted.wait()
                self._prompted.clear()
                if self._reconnect:
                    raise _Reconnect
                await survey()

    async def _read_nodes(self, session: Session) -> None:
        nodes = await session.nodes.fresh()
        self._error = self._dormant = None
        self._notice_restart(session)
        for gone in self._nodes.keys() - nodes.keys():
            self._nodes.pop(gone).close()
        for node in nodes.values():
            if node.id not in self._nodes:
                self._nodes[node.id] = NodeWatch(node, self._reaper)
                self._reaper.tally.resource_names.update(plain(node.resources))
            self._nodes[node.id].node = node

    def _notice_restart(self, session: Session) -> None:
        new_head = self._succession.is_new_head(session.head)
        if self._succession.observe(session.ray.gcs, session.head):
            self._reaper.emit(GcsRestarted())
        if new_head:
            # Only the new head's row shows which nodes are exposed, and it may come late.
            for watch in self._nodes.values():
                watch.wake()

    async def _look_at_every_node(self, began: float) -> None:
        watches = list(self._nodes.values())
        for watch in watches:
            watch.look_again()
        for watch in watches:
            await watch.looked.wait()
        tally = self._reaper.tally
        tally.last_scan = clock.now()
        tally.scan_duration.observe(clock.now() - began)
        if watches and all(watch.status.inspected for watch in self._nodes.values()):
            tally.last_complete_scan = clock.now()
