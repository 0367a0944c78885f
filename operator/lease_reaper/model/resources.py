"""Arithmetic on amounts of resources. Ray has several names for one GPU, and it counts once."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

Resources = Mapping[str, float]

# A placement group's share of a GPU is both `GPU_group_<id>` and `GPU_group_<bundle>_<id>`.
_GROUPED = re.compile(r"(?P<name>.+?)_group_(?:(?P<index>\d+)_)?(?P<id>[0-9a-f]{36})", re.DOTALL)
# Each task or actor in a group takes a little of this resource, whatever else it uses.
BUNDLE_MARKER = "bundle"
# A node with GPUs has one unit of the resource `accelerator_type:MODEL`.
ACCELERATOR_TYPE = "accelerator_type:"
# Serve's `max_replicas_per_node` is a share of the resource with this prefix and APP:DEPLOYMENT.
REPLICA_LIMIT = "node:__internal_implicit_resource_"
# These are in bytes, and the object store's free amount does not follow from leases.
_MEMORY = ("memory", "object_store_memory")
# Ray gives these out device by device: GPU, and its default `custom_unit_instance_resources`.
ACCELERATORS = frozenset(
    {"GPU", "TPU", "NPU", "HPU", "RBLN", "neuron_cores", "FURIOSA", "TTNPU", "MBLT", "MLU"}
)


class Name(NamedTuple):
    """The parts of a resource's name."""

    plain: str
    group_id: str | None = None
    bundle_index: int | None = None

    @staticmethod
    @lru_cache(maxsize=256)
    def parse(name: str) -> "Name":
        if "_group_" in name and (parts := _GROUPED.fullmatch(name)):
            return Name(parts["name"], parts["id"], int(parts["index"]) if parts["index"] else None)
        return Name(name)

    @property
    def is_bookkeeping(self) -> bool:
        return self.plain.startswith("node:") or bool(self.group_id and self.plain == BUNDLE_MARKER)

    @property
    def is_counted(self) -> bool:
        """Whether a node's balance includes this resource."""
        return not self.is_bookkeeping and self.plain not in _MEMORY


def is_a_node_address(name: str) -> bool:
    """Whether a resource is one that only one node has: `node:ADDRESS`, or that of the head."""
    return name.startswith("node:") and not name.startswith(REPLICA_LIMIT)


def plain(resources: Resources) -> dict[str, float]:
    """Each resource once, under its own name, without Ray's bookkeeping entries."""
    named: dict[str, float] = {}
    for key, amount in resources.items():
        name = Name.parse(key)
        if amount > 0 and not name.is_bookkeeping:
            named[name.plain] = max(named.get(name.plain, 0), amount)
    return dict(sorted(named.items(), key=lambda item: (item[0] != "GPU", item[0])))


def without_memory(resources: Resources) -> dict[str, float]:
    """Like `plain`, but only the resources that a node's balance includes."""
    return {name: amount for name, amount in plain(resources).items() if name not in _MEMORY}


def accelerators(resources: Resources) -> dict[str, float]:
    """The accelerators among these resources, without any that are inside a bundle."""
    return {name: x for name, x in resources.items() if name in ACCELERATORS and x > 0}


def added(parts: Iterable[Resources]) -> dict[str, float]:
    sums: dict[str, float] = {}
    for part in parts:
        for name, amount in part.items():
            sums[name] = sums.get(name, 0) + amount
    return sums


def beyond(have: Resources, taken: Resources) -> dict[str, float]:
    """`have` minus `taken`, without the resources of which nothing is left."""
    # A dump gives a lease's amounts to six digits.
    left = ((name, x - taken.get(name, 0), x * 1e-5) for name, x in have.items())
    return {name: round(x, 4) for name, x, error in left if x > max(error, 0.00005)}


def common(one: Resources, other: Resources) -> dict[str, float]:
    """The smaller amount of each resource that both have."""
    return {name: min(amount, other[name]) for name, amount in one.items() if name in other}


def fits(want: Resources, have: Resources) -> bool:
    return not beyond(want, have)


def shape(resources: Resources) -> frozenset[tuple[str, float]]:
    """A request's resources as a key. Ray counts in ten-thousandths."""
    return frozenset((name, round(amount, 4)) for name, amount in resources.items() if amount > 0)


def is_one_cpu(amounts: Iterable[tuple[str, float]]) -> bool:
    return plain(dict(amounts)) == {"CPU": 1}


def number(amount: float) -> float:
    """1 rather than 1.0, and 0.3 rather than 0.30000000000000004."""
    rounded = round(amount, 4)
    return int(rounded) if rounded == int(rounded) else rounded


def describe(resources: Resources) -> str:
    """The amounts in words, such as "1 GPU (H100), 2 CPU, 1.5 GiB of memory"."""
    named = plain(resources)
    types = [x.removeprefix(ACCELERATOR_TYPE) for x in named if x.startswith(ACCELERATOR_TYPE)]
    words = {x: amount_of(x, named[x]) for x in named if not x.startswith(ACCELERATOR_TYPE)}
    if types:
        device = next(iter(accelerators(named)), ACCELERATOR_TYPE)
        models = " and ".join(types)
        words[device] = (
            f"{words[device]} ({models})" if device in words else f"a node with {models}"
        )
    return ", ".join(words.values()) or "no resources"


def amount_of(name: str, amount: float) -> str:
    """One amount in words. Ray counts memory in bytes."""
    if name not in _MEMORY:
        return f"{number(amount)} {name}"
    size, unit = (amount / 2**30, "GiB") if amount >= 2**30 else (amount / 2**20, "MiB")
    return f"{number(round(size, 1 if size >= 1 else 4))} {unit} of {name.replace('_', ' ')}"
