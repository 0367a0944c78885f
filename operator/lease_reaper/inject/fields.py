"""Reads and writes the fields of a parsed manifest.

People write manifests by hand, so any field may have the wrong type. These functions then raise a
ManifestError that says which field is wrong.
"""

from typing import Any

from lease_reaper.model.errors import UsageError

# A mapping in a parsed manifest, such as a pod or a container.
Tree = dict[str, Any]


class ManifestError(UsageError):
    """An error in a manifest, with the mapping (`where`) and the key that cause it.

    `lease-reaper inject` uses the mapping and the key to find the line number for its message.
    """

    def __init__(self, message: str, where: Tree, key: str | None = None) -> None:
        super().__init__(message)
        self.where = where
        self.key = key


def items(parent: Tree, key: str) -> list[Tree]:
    """Return the list of mappings under the key, or an empty list if there is none."""
    found = parent.get(key) or []
    if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
        raise ManifestError(f"{key} must be a list of mappings", parent, key)
    return found


def optional(parent: Tree, key: str) -> Tree:
    """Return the mapping under the key. If there is none, return an empty, unattached mapping."""
    found = parent.get(key) or {}
    if not isinstance(found, dict):
        raise ManifestError(f"{key} must be a mapping", parent, key)
    return found


def required(parent: Tree, key: str) -> Tree:
    """Return the mapping under the key. A missing or empty mapping is an error."""
    if found := optional(parent, key):
        return found
    raise ManifestError(f"{key} is missing", parent)


def ensured(parent: Tree, key: str) -> Tree:
    """Return the mapping under the key, after adding an empty mapping if there is none."""
    found = parent[key] = optional(parent, key)
    return found


def put(parent: Tree, key: str, entry: Tree) -> None:
    """Add an entry to the list under the key, or replace the entry that has the same `name`."""
    entries = parent[key] = items(parent, key)
    names = [each.get("name") for each in entries]
    if entry["name"] in names:
        entries[names.index(entry["name"])] = entry
    else:
        entries.append(entry)
