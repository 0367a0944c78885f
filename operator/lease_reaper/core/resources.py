"""Ray's resources, in real units."""

import re
from collections.abc import Mapping

Resources = Mapping[str, float]

# A placement group's share of a GPU is both `GPU_group_<id>` and `GPU_group_<bundle>_<id>`.
_GROUPED = re.compile(r"(?P<name>.+?)_group_(?:\d+_)?[0-9a-f]{36}", re.DOTALL)


def plain(resources: Resources) -> dict[str, float]:
    """Each resource once, under its own name, without Ray's bookkeeping entries."""
    named: dict[str, float] = {}
    for key, amount in resources.items():
        grouped = _GROUPED.fullmatch(key)
        name = grouped["name"] if grouped else key
        if amount > 0 and not name.startswith("node:") and not (grouped and name == "bundle"):
            named[name] = max(named.get(name, 0), amount)
    return dict(sorted(named.items(), key=lambda item: (item[0] != "GPU", item[0])))


def shape(resources: Resources) -> frozenset[tuple[str, float]]:
    """A request's resources as a key. Ray counts in ten-thousandths."""
    return frozenset((name, round(amount, 4)) for name, amount in resources.items() if amount > 0)


def number(amount: float) -> float:
    """1 rather than 1.0, and 0.3 rather than 0.30000000000000004."""
    rounded = round(amount, 4)
    return int(rounded) if rounded == int(rounded) else rounded


def describe(resources: Resources) -> str:
    listed = ", ".join(f"{number(amount)} {name}" for name, amount in plain(resources).items())
    return listed or "no resources"
