"""A few dozen seeds of the simulation, and proof that it can fail. `make simulate` runs more."""

import logging

import pytest

from lease_reaper.controller import operator
from lease_reaper.kinds.verdicts import Healthy, Unknown
from lease_reaper.model.replies import ReplyWatch
from lease_reaper.reports import build
from lease_reaper.scanner.tracker import TrackedFinding
from tests.simulation.run import simulate
from tests.support.seeds import seeds


@pytest.fixture(autouse=True)
def _quiet(monkeypatch):
    """Keep the product's log out of pytest's output. The simulation reads the log itself."""
    monkeypatch.setattr(logging.getLogger("lease_reaper"), "propagate", False)


@pytest.mark.parametrize("seed", seeds(8, 24))
def test_a_random_history_has_kills_and_breaks_no_invariant(seed):
    result = simulate(seed)
    assert result.violations == []
    assert result.kills > 0


def test_a_seed_gives_the_same_run_again():
    assert simulate(100) == simulate(100)


def reconcile_only_on_a_change(patch):
    """With this bug, a leader whose Lease lapsed unnoticed stays idle until an object changes."""
    patch(operator, "RESYNC_SECONDS", None)


def take_unknown_for_healthy(patch):
    observe = TrackedFinding.observe

    def forgetful(self, kind, verdict, dump, now):
        observe(self, kind, Healthy() if isinstance(verdict, Unknown) else verdict, dump, now)
        self.may_be_overdue = False

    patch(TrackedFinding, "observe", forgetful)


def lose_the_pending_kills(patch):
    stored_leaks = build.stored_leaks
    no_kills = {"pending_kills": None}
    patch(build, "stored_leaks", lambda status: stored_leaks(status.model_copy(update=no_kills)))


def take_any_reply_for_proof(patch):
    """With this bug, a reply to an earlier call counts as proof that the grant's reply arrived."""
    any_reply = property(lambda watch: watch.latest.successes > watch.first.successes)
    patch(ReplyWatch, "earlier_replies_have_arrived", any_reply)


@pytest.mark.parametrize(
    ("put_back", "violation", "likely_seed"),
    [
        (reconcile_only_on_a_change, "a leader scans nothing", 16),
        (take_unknown_for_healthy, "reads as complete, and hides", 1),
        (lose_the_pending_kills, "the totals have", 141),
        (take_any_reply_for_proof, "a healthy worker is killed", 20),
    ],
)
def test_the_simulation_finds_a_bug_that_is_put_back(monkeypatch, put_back, violation, likely_seed):
    """Any change to the code changes the runs, so the search starts at a seed that once failed."""
    put_back(monkeypatch.setattr)
    candidates = range(likely_seed, likely_seed + 200)
    found = next((x for x in candidates if violation in str(simulate(x).violations)), None)
    print("found with seed", found)
    assert found is not None
