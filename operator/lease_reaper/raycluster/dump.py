"""Parses a raylet's dump, the file `debug_state.txt`.

The dump is the only place where Ray says which worker has which lease. Its format is not stable
between Ray versions. So any text that the parser does not recognise is an error, and is never read
as "no leases" (safety rule 2). tests/data/dumps has real dumps from several versions.
"""

import hashlib
import math
import re
import sys
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest

from lease_reaper.model.dump import Devices, Dump, Grant, Lease
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.resources import ACCELERATORS, Name, Resources, without_memory

# A node with 1,000 workers writes less than 1 MiB.
LARGEST_DUMP_BYTES = 16 << 20
_MAX_GRANTS = 100_000

# When the dashboard of an old Ray relays the file, it puts a "1" before the text.
_HEADER = re.compile(
    r"1?NodeManager:\nNode ID: (?P<node_id>[0-9a-f]{56})\nNode name: .*\n"
    r"InitialConfigResources: \{(?P<resources>.*)\}\n"
)
_LAST_LINE = re.compile(r"\nDebugString\(\) time ms: \d+\s*")
_LEASE_LIST_START = "\nResource usage {\n"
_LEASE_START = re.compile(r" *- \(language=(?P<language>[A-Z]+) actor_or_task=?")
_LEASE_END = re.compile(
    r"(?P<pid>\d{1,10})(?: worker_id=(?P<worker_id>[0-9a-f]{56}))?\): \{(?P<resources>.*)\}"
)
_QUEUE_LABELS = (
    r"Infeasible queue length",
    r"Schedule queue length",
    r"(?:Dispatch|Grant) queue length",
    r"Waiting (?:tasks|leases) size",
)
# An old Ray ends each of the two lists with two closing braces.
_LOCAL_RESOURCES = re.compile(
    r' Local resources: \{"total":\{(.*?)\}\}?, "available": \{(.*?)\}\}?, "labels"', re.DOTALL
)
_AMOUNTS_BY_DEVICE = re.compile(r"(.+?): \[((?:-?\d{1,20}(?:, -?\d{1,20})*)?)\](?:, |$)", re.DOTALL)
_GRANT_SECTION = re.compile(
    r"\n(?:Running tasks|Granted leases) by scheduling class:(.*?)\n={50}\n", re.DOTALL
)
_GRANT = re.compile(
    r"\d+ function_descriptor=\{(?P<descriptor>.*?)\} scheduling_strategy=.*"
    r" resource_set=\{(?P<resources>[^}]*)\}.*: (?P<count>\d{1,5})/\d+",
    re.DOTALL,
)
_FUNCTION = re.compile(r", class_name=(.*), function_name=(.*), [a-z_]+=[^,]*", re.DOTALL)
_WORKER_COUNT = re.compile(r"\n- num [A-Z]+ workers: (\d{1,9})\n")
_EVENT_COUNT = re.compile(
    r"\n\tNodeManager(?:Service\.grpc_server|\.deadline_timer)"
    r"\.(NotifyGCSRestart|debug_state_dump) - (\d{1,15}) total"
)


class TornDump(ReadError):
    """The error for a dump that was read while the raylet was writing it.

    The raylet rewrites the file in place, so a second attempt usually gets the whole file.
    """

    def __init__(self) -> None:
        message = "The raylet's dump is cut short. Check that the node's disk is not full."
        super().__init__(Cause.PARTIAL, message)


def parse_dump(content: bytes, earlier: Dump | None = None) -> Dump:
    """Parse a dump. Raises TornDump if it is incomplete, and ReadError if its format is unknown.

    Parsing the leases and the amounts of resources takes most of the time. They are reused from the
    `earlier` dump if their text has not changed, which is often the case.
    """
    text = content.decode(errors="replace")
    if not _LAST_LINE.fullmatch(text, max(0, text.rfind("\nDebugString()"))):
        raise TornDump
    head = _HEADER.match(text)
    before, usage, after = text.partition(_LEASE_LIST_START)
    workers = _WORKER_COUNT.findall(after)
    local = _LOCAL_RESOURCES.search(before)
    if not (head and usage and workers and local):
        raise _unknown_format("layout")

    calls = {name: int(count) for name, count in _EVENT_COUNT.findall(after)}
    end_of_list = after.find("\n}\n", max(0, after.rfind(" pid=")))
    digest = _digest(f"{head['resources']}{local[0]}{after[:end_of_list]}".encode())
    if earlier and earlier.holdings_digest == digest:
        leases, total, free, devices = earlier.leases, earlier.total, earlier.free, earlier.devices
    else:
        leases = _leases(after, _scale(head["resources"]))
        total, free, devices = _local_amounts(local[1], local[2])
    dump = Dump(
        node_id=head["node_id"],
        digest=_digest(content.removeprefix(b"1")),
        leases=leases,
        holdings_digest=digest,
        queued=sum(_count(rf"\n{queue}", before) for queue in _QUEUE_LABELS),
        starting=_count(r"\nnum_(?:tasks|leases)_waiting_for_workers", before),
        draining=bool(_count(r" is_draining", before)),
        workers=sum(map(int, workers)),
        idle_workers=_count(r"\n- num idle workers", after),
        gcs_restarts=calls.get("NotifyGCSRestart", 0),
        serial=calls.get("debug_state_dump"),
        total=total,
        free=free,
        devices=devices,
        failed_registrations=_count(r"process_failed_pending_registration", after, default=0),
        waiting_for_memory=_count(r"\nnum_waiting_for_plasma_memory", before, default=0),
        pinned_bytes=_count(r"\nTotal size of pinned (?:task|lease) arguments", before, default=0),
        primary_object_bytes=_count(r"\n- pinned objects size", after, default=0),
    )
    needs_grants = dump.starting or dump.unlisted_workers or dump.waiting_for_memory
    return replace(dump, grants=_grants(after)) if needs_grants else dump


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _unknown_format(part: str) -> ReadError:
    message = f"The raylet's dump has an unknown {part}. This version of Ray cannot be inspected."
    return ReadError(Cause.UNSUPPORTED, message)


def _count(label: str, text: str, default: int | None = None) -> int:
    """Return the number after a label. A missing label is an error unless there is a `default`.

    Give a default only for a counter that no kill depends on.
    """
    if match := re.search(rf"{label}: (\d{{1,15}})\b", text):
        return int(match[1])
    if default is None:
        raise _unknown_format("set of counters")
    return default


def _scale(node_resources: str) -> float:
    """Return the number that stands for one whole resource in a lease's line: 1 or 10,000.

    Old versions of Ray count in ten-thousandths. Every node has exactly one of its own `node:`
    resource, so the amount of that resource shows the unit.
    """
    for name, amount in _amounts(node_resources).items():
        if name.startswith("node:") and amount in (1, 10_000):
            return amount
    raise _unknown_format("unit")


def _amounts(text: str) -> dict[str, float]:
    amounts = {}
    for entry in filter(None, text.split(", ")):
        name, _, amount = entry.rpartition(": ")
        try:
            amounts[name] = float(amount)
        except ValueError:
            raise _unknown_format("amount") from None
        if not name or not math.isfinite(amounts[name]):
            raise _unknown_format("amount")
    return amounts


def _local_amounts(total_text: str, free_text: str) -> tuple[Resources, Resources, Devices]:
    """Return the node's total resources, its free resources, and both for each accelerator."""
    total, free = _by_device(total_text), _by_device(free_text)
    return (
        {name: round(sum(amounts), 4) for name, amounts in total.items()},
        {name: round(sum(amounts), 4) for name, amounts in free.items()},
        {
            name: _paired(amounts, free.get(name, ()))
            for name, amounts in total.items()
            if Name.parse(name).plain in ACCELERATORS
        },
    )


def _by_device(text: str) -> dict[str, tuple[float, ...]]:
    """Parse amounts such as `GPU: [10000, 4000]`, which every Ray gives in ten-thousandths."""
    amounts, at = {}, 0
    while at < len(text):
        if not (entry := _AMOUNTS_BY_DEVICE.match(text, at)):
            raise _unknown_format("list of resources")
        amounts[sys.intern(entry[1])], at = _numbers(entry[2]), entry.end()
    return amounts


# Most nodes of a cluster have the same lists of amounts. The caches let them share one copy.
@lru_cache(maxsize=256)
def _numbers(text: str) -> tuple[float, ...]:
    return tuple(int(each) / 10_000 for each in text.replace(",", " ").split())


@lru_cache(maxsize=256)
def _paired(total: tuple[float, ...], free: tuple[float, ...]) -> tuple[tuple[float, float], ...]:
    return tuple(zip_longest(total, free, fillvalue=0.0))


def _grants(text: str) -> list[Grant] | None:
    """Parse the section that counts the granted requests of each function and size.

    Returns None if the section has an unknown format. That is not an error, because the leases that
    the dump lists can still be checked.
    """
    section = _GRANT_SECTION.search(text)
    if not section:
        return None
    before_the_first, *entries = section[1].split("\n    - {depth=")
    grants: list[Grant] = []
    for entry in map(_GRANT.fullmatch, entries):
        if not entry or len(grants) > _MAX_GRANTS:
            return None
        try:
            held = _amounts(entry["resources"].replace(" : ", ": "))
        except ReadError:
            return None
        # Name the function as a lease's line does: `Class.method` or `function`, without the
        # module.
        named = _FUNCTION.search(entry["descriptor"])
        parts = (part.rpartition(".")[2] for part in named.groups()) if named else ()
        grant = Grant(".".join(filter(None, parts)), without_memory(held))
        grants += [grant] * int(entry["count"])
    return None if before_the_first else grants


def _leases(text: str, scale: float) -> tuple[Lease, ...]:
    leases: list[Lease] = []
    entry: list[str] = []
    # The last dump of every node stays in memory, so leases with the same resources share one dict.
    shapes: dict[str, Resources] = {}
    for line in text.split("\n"):
        if not entry and line == "}":
            return _without_duplicate_workers(leases)
        if not entry and not _LEASE_START.match(line):
            raise _unknown_format("lease line")
        # A class name may contain a line break. So an entry continues until a line ends with a pid
        # and resources.
        front, found, back = line.rpartition(" pid=")
        end = _LEASE_END.fullmatch(back) if found else None
        entry.append(front if end else line)
        if end:
            whole, entry = "\n".join(entry), []
            start = _LEASE_START.match(whole)
            if not start or _LEASE_START.search(whole, start.end()):
                raise _unknown_format("lease line")
            language, function = map(sys.intern, (start["language"], whole[start.end() :]))
            if (listed := end["resources"]) not in shapes:
                shapes[listed] = {name: x / scale for name, x in _amounts(listed).items()}
            pid = int(end["pid"])
            leases.append(Lease(language, function, pid, end["worker_id"], shapes[listed]))
    raise _unknown_format("lease line")


def _without_duplicate_workers(leases: list[Lease]) -> tuple[Lease, ...]:
    if len({lease.worker_id or lease.pid for lease in leases}) < len(leases):
        raise _unknown_format("list of leases, with one worker in it twice")
    return tuple(leases)
