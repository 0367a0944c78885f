"""Tests on the model of the command's question, its dry runs and its exit codes."""

import asyncio
import contextlib
import getpass
import io

import pytest

from lease_reaper.cli import wiring
from lease_reaper.cli.app import app
from lease_reaper.model.policy import StaticPolicy
from lease_reaper.release import ending
from tests.release.person import KILL, Connection, actor
from tests.support.model import World


class Terminal(io.StringIO):
    """A terminal at which `answer` has been typed, once `meanwhile` has happened."""

    def __init__(self, answer, meanwhile=lambda: None):
        super().__init__(answer)
        self._meanwhile = meanwhile

    def isatty(self):
        return True

    def readline(self):
        self._meanwhile()
        return super().readline()


class Command:
    """Runs the command in this process, on a model that has one actor named `model`."""

    def __init__(self, monkeypatch, capsys):
        async def add_actor():
            return actor(self.world, self.world.add_node(), "model")

        @contextlib.asynccontextmanager
        async def way_to(settings, _):
            source = StaticPolicy(settings.policy())
            yield wiring.Way(lambda: self.ray, source, settings.tuning(), ("", ""))

        self.world, self._monkeypatch, self._capsys = World(), monkeypatch, capsys
        self.ray, self.process = Connection(self.world), asyncio.run(add_actor())
        monkeypatch.setattr(wiring, "way_to", way_to)

    def __call__(self, *flags, stdin=None, name="model"):
        """Returns the exit code, and all that was printed."""
        self._monkeypatch.setattr("sys.stdin", stdin or io.StringIO("y\n"))
        code = app(["release", "--actor", name, *flags], standalone_mode=False)
        return code, "".join(self._capsys.readouterr())

    @property
    def has_changed_nothing(self):
        return self.process.alive and not self.ray.stored


@pytest.fixture
def release(monkeypatch, capsys):
    return Command(monkeypatch, capsys)


def test_a_yes_at_a_terminal_releases_the_actor_and_records_the_user(release):
    code, said = release(stdin=Terminal("Yes\n"))
    assert (code, release.process.alive) == (0, False)
    assert said.index("Last use") < said.index("[y/N]") < said.index("Released the actor model")
    assert {x["user"].partition("@")[0] for x in release.ray.stored} == {getpass.getuser()}


@pytest.mark.parametrize("answer", ["", "\n", "n\n", "yesterday\n"])
def test_any_other_answer_ends_nothing(release, answer):
    code, said = release(stdin=Terminal(answer))
    assert (code, "Nothing was ended" in said, release.has_changed_nothing) == (1, True, True)


def test_a_yes_from_a_pipe_is_not_enough(release):
    code, said = release()
    assert (code, "add --yes" in said, release.has_changed_nothing) == (2, True, True)
    assert release("--yes")[0] == 0


def test_a_call_while_the_question_is_open_ends_nothing(release):
    code, said = release(stdin=Terminal("y\n", lambda: release.process.become(tasks_run=2)))
    assert (code, "has been used since" in said, release.process.alive) == (1, True, True)


@pytest.mark.parametrize("way", ["--dry-run", "DRY_RUN=true", "MODE=dry-run"])
def test_a_dry_run_shows_the_actor_and_neither_ends_nor_records_anything(release, monkeypatch, way):
    name, _, value = way.partition("=")
    if value:
        monkeypatch.setenv(f"LEASE_REAPER_{name}", value)
    code, said = release("--yes", *([] if value else [way]))
    assert (code, "1 GPU" in said, release.has_changed_nothing) == (1, True, True)


def test_an_unknown_name_lists_the_candidates(release):
    code, said = release("--yes", name="modle")
    assert (code, release.has_changed_nothing) == (2, True)
    assert f"{release.process.says.actor_id}  actor model" in said


def test_a_release_that_is_not_confirmed_is_neither_a_success_nor_harmless(release, monkeypatch):
    monkeypatch.setattr(ending, "TIMEOUT_SECONDS", 0)
    release.ray.ignored = [KILL]
    code, said = release("--yes")
    assert (code, "is not confirmed" in said, "Nothing was ended" in said) == (2, True, False)
