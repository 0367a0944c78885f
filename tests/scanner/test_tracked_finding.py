"""Tests of a finding's state machine by itself, under any order of verdicts."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lease_reaper.kinds.stale_lease import StaleLease
from lease_reaper.kinds.unresponsive_worker import UnresponsiveWorker
from lease_reaper.kinds.verdicts import Evidence, Leak, Unknown
from lease_reaper.model.dump import Dump
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Node
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.processes.table import Process
from lease_reaper.remedies.kill_worker import KillWorker
from lease_reaper.remedies.signal_process import SignalProcess
from lease_reaper.scanner.tracker import COOL_OFF_SECONDS, State, TrackedFinding

NODE = Node("node", "10.0.0.1")
STALE = Evidence(reason="", grace=10, remedy=KillWorker("w"))
UNKNOWN = Unknown(ReadError(Cause.UNREACHABLE, "A blip."))
KIND = StaleLease()
NEITHER_HEALTHY_NOR_GONE = [
    (KIND, UNKNOWN),
    (KIND, Leak(STALE)),
    (KIND, Leak(replace(STALE, grace=120))),
    (UnresponsiveWorker(), Leak(replace(STALE, grace=120))),
    (KIND, Leak(replace(STALE, hold=Hold.WORKER_IN_USE))),
]


def dump_at(second):
    return Dump(NODE.id, str(second), written=second)


@settings(deadline=None)
@given(st.lists(st.tuples(st.sampled_from(NEITHER_HEALTHY_NOR_GONE), st.integers(1, 70))))
def test_only_healthy_or_gone_ends_a_leak_and_unknown_restarts_its_grace_period(steps):
    finding, now, unbroken_since, was_shown = (
        TrackedFinding(KIND, "w", STALE, NODE, 0),
        0,
        None,
        False,
    )
    for (kind, verdict), seconds in steps:
        now += seconds
        finding.observe(kind, verdict, dump_at(now), now)
        unbroken_since = None if verdict is UNKNOWN else unbroken_since or now
        if finding.is_due(dump_at(now), now):
            assert now - unbroken_since >= finding.evidence.grace
            finding.spare(Outcome.WOULD_REAP, None, now)
        assert finding.is_open
        assert finding.is_leaking or not was_shown
        was_shown = finding.is_leaking


def test_the_same_dump_never_counts_twice():
    """A dump's timestamp is computed from two clocks and may move. Advice has no grace period."""
    for evidence, written in ((STALE, 50), (replace(STALE, grace=0), 0)):
        finding = TrackedFinding(KIND, "w", evidence, NODE, 0)
        finding.observe(KIND, Leak(evidence), dump_at(0), 0)
        assert not finding.is_due(replace(dump_at(0), written=written), 50)
        assert finding.is_due(dump_at(50), 50)


@pytest.mark.parametrize(("early", "is_due"), [(0.004, True), (0.01, True), (0.05, False)])
def test_a_timestamp_that_is_one_tick_early_does_not_cost_another_dump(early, is_due):
    finding, grace = TrackedFinding(KIND, "w", STALE, NODE, 0), STALE.grace
    finding.observe(KIND, Leak(STALE), dump_at(0), 0)
    assert finding.is_due(dump_at(grace - early), grace) == is_due
    assert not finding.is_due(dump_at(grace - early), grace - early)


def test_only_a_process_that_got_its_signals_is_said_to_have_survived_them():
    leak = Leak(replace(STALE, remedy=SignalProcess(Process(7, 1))))
    for error, hold in ((None, Hold.SURVIVED_SIGKILL), ("Not permitted.", None)):
        finding = TrackedFinding(KIND, "w", leak.evidence, NODE, 0)
        finding.observe(KIND, leak, dump_at(0), 0)
        finding.record_kill("me", 10)
        finding.kill_error = error
        finding.observe(KIND, leak, dump_at(30), 30)
        assert finding.state is State.FAILED
        finding.observe(KIND, leak, dump_at(31 + COOL_OFF_SECONDS), 31 + COOL_OFF_SECONDS)
        assert finding.evidence.hold is hold
