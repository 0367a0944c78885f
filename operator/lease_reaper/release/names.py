"""Finds the one actor or placement group that a person has named. It never guesses."""

from collections.abc import Sequence

from lease_reaper.model.errors import UsageError
from lease_reaper.model.facts import Actor, PlacementGroup
from lease_reaper.model.jobs import submission_run_by
from lease_reaper.model.resources import Resources, accelerators, added, plain
from lease_reaper.model.text import printable, short

Target = Actor | PlacementGroup


class NoSingleMatch(UsageError):
    """A name is unknown or ambiguous. `candidates` are what the person may have meant."""

    def __init__(self, message: str, candidates: Sequence[Target]) -> None:
        super().__init__(message)
        self.candidates = candidates


def find(name: str, among: Sequence[Target], noun: str) -> Target:
    """Return the only one with this name or id. A class, or part of a name, is not enough."""
    matches = [each for each in among if name in _names_of(each)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        fault = f"{len(matches)} {noun}s are named {printable(name, 80)}."
        raise NoSingleMatch(f"{fault} Nothing was ended. Give the id of the one you mean.", matches)

    def likeliest_first(each: Target) -> tuple[bool, bool, str]:
        is_alike = name.lower() in f"{label(each)} {each.id}".lower()
        return not is_alike, not accelerators(plain(resources_of(each))), label(each)

    fault = f"No live {noun} has the name or id {printable(name, 80)}."
    raise NoSingleMatch(f"{fault} Nothing was ended.", sorted(among, key=likeliest_first))


def _names_of(target: Target) -> set[str]:
    """`gpus` shows a placement group with no name by its short id, and a supervisor by its job."""
    submission_id = submission_run_by(target) if isinstance(target, Actor) else None
    return set(filter(None, (target.name, target.id, short(target.id), submission_id)))


def label(target: Target) -> str:
    """What to call it in a sentence, such as "actor notebook" or "unnamed actor of class Model"."""
    noun = "actor" if isinstance(target, Actor) else "placement group"
    if target.name:
        return f"{noun} {printable(target.name, 80)}"
    if isinstance(target, Actor):
        return f"unnamed actor of class {printable(target.class_name, 60)}"
    return f"unnamed {noun}"


def resources_of(target: Target) -> Resources:
    """What it holds, or waits for."""
    if isinstance(target, Actor):
        return target.resources
    return added(bundle.resources for bundle in target.bundles)
