"""Shows the GpuReports of a fleet, for `lease-reaper gpus` with no cluster: as tables or JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lease_reaper.account.states import GpuState
from lease_reaper.model.resources import added, describe, number, plain
from lease_reaper.model.text import counted, duration, printable
from lease_reaper.reports.cluster_report import ClusterReport, fleet_totals
from lease_reaper.reports.gpu_report import StoredHolder, StoredWaiting
from lease_reaper.views.allocation_document import allocation_document
from lease_reaper.views.columns import columns
from lease_reaper.views.documents import SCHEMA, Document, moment

_MOST_HOLDER_ROWS, _MOST_WAITING_ROWS = 15, 10
_HOLDER_ORDER = (GpuState.LEAKED, GpuState.IDLE, GpuState.UNMEASURED, GpuState.BUSY)
_STATE_OF_USE = {"busy": GpuState.BUSY, "idle": GpuState.IDLE}


def fleet_document(reports: Sequence[ClusterReport]) -> Document:
    """Programs read this JSON, so fields may be added, but never changed."""
    return {
        "schema": SCHEMA,
        "complete": bool(reports) and not any(each.problem for each in reports),
        "gpus": _counts(fleet_totals(reports)),
        "clusters": [_cluster_document(each) for each in reports],
    }


def _cluster_document(each: ClusterReport) -> Document:
    status, account = each.status, allocation_document(each.present_allocation)
    del account["schema"]
    return {
        "namespace": each.namespace,
        "name": each.name,
        "owner": status.owner,
        "team": status.team,
        "age_seconds": None if each.age is None else round(each.age),
        "stale": each.is_stale,
        "problem": each.problem,
        "dormant": status.dormant,
        "gpus": None if each.is_missing else _counts(each.gpus),
        **account,
        "reported_at": status.observed_at,
        "complete": not each.problem,
    }


def _counts(gpus: dict[GpuState, float]) -> Document:
    return {"total": number(sum(gpus.values())), **{k.value: number(x) for k, x in gpus.items()}}


def fleet_lines(reports: Sequence[ClusterReport]) -> Iterator[str]:
    totals = fleet_totals(reports)
    states = ", ".join(f"{amount} {state}" for state, amount in totals.items() if amount)
    missing = sum(each.is_missing for each in reports)
    if reported := len(reports) - missing:
        gpus = f"{number(sum(totals.values()))} GPUs in {counted(reported, 'cluster')}"
        yield f"{gpus}: {states}." if states else f"{gpus}."
    if missing:
        yield f"The GPUs of {counted(missing, 'cluster')} with no report are unknown."
    yield ""
    headings = ["CLUSTER", "TEAM", "GPUS", *(state.upper() for state in GpuState), "WAITING", "AGE"]
    yield from columns(headings, map(_cluster_row, reports))
    # What a stale report lists may have changed long ago.
    fresh = [each for each in reports if not each.is_stale]
    yield from _holder_lines(fresh)
    yield from _waiting_lines(fresh)
    if totals[GpuState.LEAKED]:
        yield "\nLeaked GPUs include suspects. `report` lists the proven leaks, and what to do."


def _place(each: ClusterReport) -> str:
    return f"{each.namespace}/{each.name}"


def _cluster_row(each: ClusterReport) -> list[object]:
    if each.is_missing:
        return [_place(each), *[None] * (len(GpuState) + 3), "(no report)"]
    gpus, is_known = each.gpus, not (each.is_stale or each.status.errors)
    age = "unknown" if each.age is None else duration(each.age)
    flag = " (stale)" if each.is_stale else " (incomplete)" if each.problem else ""
    waiting = each.status.waiting_count if is_known or each.status.waiting_count else None
    amounts = map(number, (sum(gpus.values()), *gpus.values()))
    return [
        _place(each),
        each.status.team,
        *amounts,
        None if each.is_stale else waiting,
        age + flag,
    ]


def _holder_lines(reports: Sequence[ClusterReport]) -> Iterator[str]:
    """The holders that need attention first. Alike ones share a row."""
    amounts: dict[tuple[GpuState, str, str, str | None, str | None], float] = defaultdict(float)
    idle: dict[object, float] = {}
    for report in reports:
        place = _place(report)
        for node in report.status.nodes:
            for holder in node.holders:
                for state, name, amount in _parts_of(holder):
                    # As in the totals, only a leak is certain on a node that was not read in full.
                    if state is GpuState.LEAKED or not node.error:
                        key = state, place, name, holder.user, holder.submission_id or holder.job_id
                        amounts[key] += amount
                        if state is GpuState.IDLE and holder.use and holder.use.idle_seconds:
                            seconds = holder.use.idle_seconds
                            idle[key] = min(idle.get(key, seconds), seconds)
    ranked = sorted(amounts, key=lambda key: (_HOLDER_ORDER.index(key[0]), -amounts[key]))
    rows = [
        [number(amounts[x]), f"idle {duration(idle[x])}" if x in idle else x[0], *x[2:], x[1]]
        for x in ranked[:_MOST_HOLDER_ROWS]
    ]
    if rows:
        yield ""
        yield from columns(["GPUS", "STATE", "HOLDER", "USER", "JOB", "CLUSTER"], rows)
    if rest := ranked[_MOST_HOLDER_ROWS:]:
        gpus = number(sum(amounts[key] for key in rest))
        yield f"Other holders have {gpus} GPUs. `gpus NAME` shows one cluster."
    if omitted := sum(each.status.nodes_omitted for each in reports):
        yield f"The reports omit {counted(omitted, 'node')}, to stay small. The totals are exact."
    if omitted := sum(x.holders_omitted for each in reports for x in each.status.nodes):
        yield f"The reports omit {counted(omitted, 'holder')}, to stay small. The totals are exact."


def _parts_of(holder: StoredHolder) -> Iterator[tuple[GpuState, str, float]]:
    leaks = [each for each in (holder, *holder.inside) if each.type == "leak"]
    for each in leaks[:1] if holder.type == "leak" else leaks:
        yield GpuState.LEAKED, f"{each.kind} {each.name}", each.amount
    if (rest := holder.amount - sum(each.amount for each in leaks)) > 0:
        state = _STATE_OF_USE.get(holder.use.state if holder.use else "", GpuState.UNMEASURED)
        yield state, _name(holder), rest


def _name(each: StoredHolder | StoredWaiting) -> str:
    if each.deployment:
        return f"Serve {each.application or ''}/{each.deployment}".replace(" /", " ")
    return f"{each.type} {each.name}"


def _waiting_lines(reports: Sequence[ClusterReport]) -> Iterator[str]:
    rows: dict[tuple[str, ...], list[tuple[StoredWaiting, float]]] = defaultdict(list)
    for report in reports:
        for each in report.status.waiting:
            wants = describe(added(map(plain, each.parts)))
            waited = report.now - moment(each.since) if each.since else 0
            rows[_place(report), _name(each), wants, each.reason].append((each, waited))
    longest = sorted(rows, key=lambda key: -max(waited for _, waited in rows[key]))
    shown = longest[:_MOST_WAITING_ROWS]
    if shown:
        yield "\nWaiting"
    for key in shown:
        (place, name, wants, reason), count = key, len(rows[key])
        first, waited = max(rows[key], key=lambda each: each[1])
        times, whose = f" x{count}" * (count > 1), f" of {first.user}" if first.user else ""
        age = f", for {'at least ' * first.since_is_first_seen}{duration(waited)}" if waited else ""
        yield printable(f"  {place}: {name}{times}{whose} wants {wants}{age}:", 300)
        yield printable(f"    {reason}", 400)
    listed = sum(len(rows[key]) for key in shown)
    if (rest := sum(each.status.waiting_count for each in reports) - listed) > 0:
        yield f"  And {rest} more. `why NAME` explains one cluster's."
