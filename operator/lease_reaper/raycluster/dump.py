"""Parses a raylet's `debug_state.txt`, the only place that ties a lease to a worker.

It is no stable format, so whatever is not recognised is an error (safety rule 2).
"""

import hashlib
import math
import re
import sys

from lease_reaper.core.errors import Cause, ReadError
from lease_reaper.core.facts import Dump, Lease
from lease_reaper.core.resources import Resources

# A node of 1,000 workers writes under 1 MiB.
LARGEST_DUMP = 16 << 20

# An old dashboard puts a 1 before the text.
_HEAD = re.compile(
    r"1?NodeManager:\nNode ID: (?P<node_id>[0-9a-f]{56})\nNode name: .*\n"
    r"InitialConfigResources: \{(?P<resources>.*)\}\n"
)
_END = re.compile(r"\nDebugString\(\) time ms: \d+\s*")
_USAGE = "\nResource usage {\n"
_LEASE_START = re.compile(r" *- \(language=(?P<language>[A-Z]+) actor_or_task=?")
_LEASE_END = re.compile(
    r"(?P<pid>\d{1,10})(?: worker_id=(?P<worker_id>[0-9a-f]{56}))?\): \{(?P<resources>.*)\}"
)
_QUEUES = (
    r"Infeasible queue length",
    r"Schedule queue length",
    r"(?:Dispatch|Grant) queue length",
    r"Waiting (?:tasks|leases) size",
)
_WORKERS = re.compile(r"\n- num [A-Z]+ workers: (\d{1,9})\n")
_RESTARTS = re.compile(r"\n\tNodeManagerService\.grpc_server\.NotifyGCSRestart - (\d{1,9}) total")


class TornDump(ReadError):
    """The raylet rewrites the file in place, so a second try usually gets all of it."""

    def __init__(self) -> None:
        super().__init__(Cause.PARTIAL, "Its dump is cut short. Check that its disk is not full.")


def parse_dump(content: bytes) -> Dump:
    text = content.decode(errors="replace")
    if not _END.fullmatch(text, max(0, text.rfind("\nDebugString()"))):
        raise TornDump
    head = _HEAD.match(text)
    before, usage, after = text.partition(_USAGE)
    workers = _WORKERS.findall(after)
    if not (head and usage and workers):
        raise _unknown("layout")

    restarts = _RESTARTS.search(after)
    return Dump(
        node_id=head["node_id"],
        digest=hashlib.blake2b(content.removeprefix(b"1"), digest_size=16).hexdigest(),
        leases=_leases(after, _scale(head["resources"])),
        queued=sum(_count(rf"\n{queue}", before) for queue in _QUEUES),
        starting=_count(r"\nnum_(?:tasks|leases)_waiting_for_workers", before),
        draining=bool(_count(r" is_draining", before)),
        workers=sum(map(int, workers)),
        idle_workers=_count(r"\n- num idle workers", after),
        gcs_restarts=int(restarts[1]) if restarts else 0,
    )


def _unknown(part: str) -> ReadError:
    message = f"Its dump has an unknown {part}. This version of Ray cannot be inspected."
    return ReadError(Cause.UNSUPPORTED, message)


def _count(label: str, text: str) -> int:
    if match := re.search(rf"{label}: (\d{{1,12}})\b", text):
        return int(match[1])
    raise _unknown("set of counters")


def _scale(node_resources: str) -> float:
    """Old dumps count in ten-thousandths. A node has exactly one of its own `node:` resource."""
    for name, amount in _amounts(node_resources).items():
        if name.startswith("node:") and amount in (1, 10_000):
            return amount
    raise _unknown("unit")


def _amounts(text: str) -> dict[str, float]:
    amounts = {}
    for entry in filter(None, text.split(", ")):
        name, _, amount = entry.rpartition(": ")
        try:
            amounts[name] = float(amount)
        except ValueError:
            raise _unknown("amount") from None
        if not name or not math.isfinite(amounts[name]):
            raise _unknown("amount")
    return amounts


def _leases(text: str, scale: float) -> tuple[Lease, ...]:
    leases: list[Lease] = []
    entry: list[str] = []
    # The last dump of every node stays in memory, so its leases share what they can.
    shapes: dict[str, Resources] = {}
    for line in text.split("\n"):
        if not entry and line == "}":
            return _distinct(leases)
        if not entry and not _LEASE_START.match(line):
            raise _unknown("lease line")
        # A class name may hold a line break, so an entry runs until a line ends as a lease does.
        front, found, back = line.rpartition(" pid=")
        end = _LEASE_END.fullmatch(back) if found else None
        entry.append(front if end else line)
        if end:
            whole, entry = "\n".join(entry), []
            start = _LEASE_START.match(whole)
            if not start or _LEASE_START.search(whole, start.end()):
                raise _unknown("lease line")
            language, function = map(sys.intern, (start["language"], whole[start.end() :]))
            if (listed := end["resources"]) not in shapes:
                shapes[listed] = {name: x / scale for name, x in _amounts(listed).items()}
            pid = int(end["pid"])
            leases.append(Lease(language, function, pid, end["worker_id"], shapes[listed]))
    raise _unknown("lease line")


def _distinct(leases: list[Lease]) -> tuple[Lease, ...]:
    if len({lease.worker_id or lease.pid for lease in leases}) < len(leases):
        raise _unknown("list of leases, with one worker in it twice")
    return tuple(leases)
