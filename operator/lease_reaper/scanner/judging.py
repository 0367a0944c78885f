"""Runs the kinds on one snapshot of a node, and gives each subject one verdict."""

from collections import defaultdict
from collections.abc import Awaitable, Sequence
from typing import NamedTuple

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import Kind
from lease_reaper.kinds.verdicts import Gone, Healthy, Leak, Unknown, Verdict
from lease_reaper.model.errors import ReadError
from lease_reaper.remedies.remedy import Done, Spared, StillThere
from lease_reaper.runtime import tasks
from lease_reaper.scanner.coverage import FailedReads
from lease_reaper.scanner.open_findings import OpenFindings
from lease_reaper.scanner.tracker import State, TrackedFinding, subject_prefix

# A leak rests on its own kind's reads. Without one, a subject is clear only if every kind says so.
_PRECEDENCE = (Leak, Unknown, Gone, Healthy)


class Judgement(NamedTuple):
    """A verdict, and the kind that gave it."""

    kind: Kind
    verdict: Verdict


async def judge_node(
    snapshot: NodeSnapshot, kinds: Sequence[Kind], findings: OpenFindings, failures: FailedReads
) -> dict[str, Judgement]:
    """Judge the subjects that the kinds propose, and those of their open findings.

    A read that fails makes only that kind's verdict on that subject `Unknown`.
    """
    judges: dict[str, list[Kind]] = defaultdict(list)
    for kind in kinds:
        subjects = [key for key, each in findings.open.items() if each.kind.name == kind.name]
        try:
            subjects += [subject_prefix(kind) + x for x in await kind.subjects(snapshot)]
        except ReadError as error:
            failures.add(error)
        for subject in dict.fromkeys(subjects):
            judges[subject].append(kind)
    # The remedy, and not a kind, says what has come of a kill.
    for subject in findings.killed_subjects:
        judges.pop(subject, None)
    earlier = {
        key: findings.open[key].as_earlier(snapshot) for key in judges.keys() & findings.open
    }

    async def judge(subject: str) -> Judgement:
        given = []
        for kind in judges[subject]:
            own_subject = subject.removeprefix(subject_prefix(kind))
            verdict = await _or_unknown(kind.judge(snapshot, own_subject, earlier.get(subject)))
            given.append(Judgement(kind, verdict))
        return min(given, key=lambda each: _PRECEDENCE.index(type(each.verdict)))

    judgements = await tasks.for_each(judges, judge, snapshot.session.tuning.workers_at_once)
    return dict(zip(judges, judgements, strict=True))


async def verify_kills(snapshot: NodeSnapshot, findings: OpenFindings) -> dict[str, Judgement]:
    """Ask the remedy of each kill that was sent what has come of it (safety rule 7)."""

    async def verdict_on(finding: TrackedFinding) -> Verdict:
        match await finding.evidence.remedy.result(snapshot):
            case Done(reaped_by):
                return Gone(reaped_by)
            case Spared():
                return Healthy()
            case StillThere():
                return Leak(finding.evidence)

    async def verify(finding: TrackedFinding) -> tuple[str, Judgement]:
        return finding.subject, Judgement(finding.kind, await _or_unknown(verdict_on(finding)))

    killed = [each for each in findings.open.values() if each.state is State.KILLED]
    return dict(await tasks.for_each(killed, verify, snapshot.session.tuning.workers_at_once))


async def _or_unknown(verdict: Awaitable[Verdict]) -> Verdict:
    try:
        return await verdict
    except ReadError as error:
        return Unknown(error.without_traceback())
