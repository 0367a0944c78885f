"""Reads the fields of a manifest that a person has written, and says where one is malformed."""

from typing import Any

from lease_reaper.model.errors import UsageError

Tree = dict[str, Any]


class ManifestError(UsageError):
    """A fault in one mapping of a manifest, or in one key of it."""

    def __init__(self, message: str, where: Tree, key: str | None = None) -> None:
        super().__init__(message)
        self.where = where
        self.key = key


def items(parent: Tree, key: str) -> list[Tree]:
    found = parent.get(key) or []
    if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
        raise ManifestError(f"{key} must be a list of mappings", parent, key)
    return found


def optional(parent: Tree, key: str) -> Tree:
    found = parent.get(key) or {}
    if not isinstance(found, dict):
        raise ManifestError(f"{key} must be a mapping", parent, key)
    return found


def required(parent: Tree, key: str) -> Tree:
    if found := optional(parent, key):
        return found
    raise ManifestError(f"{key} is missing", parent)


def ensured(parent: Tree, key: str) -> Tree:
    """The mapping under that key, which is added if there is none."""
    found = parent[key] = optional(parent, key)
    return found


def put(parent: Tree, key: str, entry: Tree) -> None:
    """Add an entry to a list, or replace the one of its name."""
    entries = parent[key] = items(parent, key)
    names = [each.get("name") for each in entries]
    if entry["name"] in names:
        entries[names.index(entry["name"])] = entry
    else:
        entries.append(entry)
