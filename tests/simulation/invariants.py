"""The invariants that must hold whatever goes wrong. They compare users' views with the truth."""

import asyncio
from collections import Counter

from lease_reaper.account.unexplained import BALANCE, UNLISTED_TASKS
from lease_reaper.kube.api import REPORTS
from lease_reaper.model.resources import added, beyond, fits
from lease_reaper.runtime import clock
from tests.simulation.network import InjectedBug
from tests.support import kuberay

# A leak is overdue after one scan interval in which to be noticed and the longest grace period.
# Each of the two also gets time for a dump and some slow replies.
OVERDUE = 60 + 120 + 2 * 35
# Seconds by which a report may lag. A sidecar's findings reach the report one scan later still.
REPORT_LAG, SIDECAR_LAG = 40, 70
# Seconds from the last read of the policy to the kill, with every reply as slow as it can be.
LAST_CHECK = 45
# Seconds for which a leader may scan nothing. An old controller has 23 s to stop.
LONGEST_UNSCANNED = 40
LEAKING = ("would-reap", "held", "failed")


class Invariants:
    def __init__(self, platform, faults):
        self.platform, self.faults = platform, faults
        self.violations = []
        # How often an overdue leak existed and could have been hidden. This shows that the check
        # ran.
        self.chances = 0
        self._began = clock.now()
        self._senders = {}
        self._unscanned_since = {}
        platform.kill_observers.append(self._at_a_kill)
        platform.remedy_observers.append(self._at_another_remedy)
        self._other_senders = set()
        platform.api.observers.append(self._at_a_write)

    def require(self, holds, violation):
        if not holds:
            self.violations.append(f"at {clock.now() - self._began:.0f} s: {violation}")

    async def keep_checking(self):
        while True:
            await asyncio.sleep(5)
            leaders = [replica for replica in self.platform.replicas if replica.leads]
            self.require(len(leaders) <= 1, "two replicas lead")
            for replica in self.platform.running_replicas:
                self._check_replica(replica)
            for sidecar in self.platform.sidecars.values():
                self._check_sidecar(sidecar)

    # Kills

    def _at_a_kill(self, reaper, process):
        self._senders.setdefault(process, set()).add(reaper)
        self.require(process in self.platform.stories.leaked_at, "a healthy worker is killed")
        self.require(not process.owner or not process.exists, "the worker of a task is killed")
        self._check_right_to_act(reaper)

    def _at_another_remedy(self, reaper, said_to_be_dead):
        self._other_senders.add(reaper)
        is_true = all(worker_id in self.platform.ray.dead for worker_id in said_to_be_dead)
        self.require(is_true, "the death of a live worker is published")
        self._check_right_to_act(reaper)

    def _check_right_to_act(self, reaper):
        if reaper in self.platform.replicas:
            holds_the_lease = reaper.operator.election.identity == self.platform.lease_holder
            self.require(holds_the_lease, "a replica kills without the Lease")
        stopped = any(start + LAST_CHECK < clock.now() < end for start, end in self.faults.stops)
        self.require(not stopped, "a kill is sent in spite of audit, off or a pause")

    # Nothing reads as clean while a leak lasts

    def _overdue(self, lag=0):
        leaks = self.platform.stories.leaked_at.items()
        return [
            process
            for process, since in leaks
            if process.alive and clock.now() - since > OVERDUE + lag
        ]

    def _require_shown(self, overdue, shown, where):
        self.chances += len(overdue)
        missed = _hidden(overdue, shown)
        self.require(not missed, f"{where} reads as complete, and hides {missed}")

    def _check_replica(self, replica):
        document = replica.findings()
        statuses = replica.operator.statuses().values()
        if document["complete"]:
            overdue = [process for process in self._overdue() if process.exists]
            self._require_shown(overdue, _shown(document, statuses), "a replica's /findings")

        # A leader may scan nothing while it waits for its report, but never for long.
        errors = [each["error"] for each in document["clusters"] if each["error"]]
        idle = replica.leads and not replica.operator.why_not_scanning() and not statuses
        if idle or any("No scanner" in error["message"] for error in errors):
            since = self._unscanned_since.setdefault(replica, clock.now())
            self.require(clock.now() - since < LONGEST_UNSCANNED, "a leader scans nothing")
        else:
            self._unscanned_since.pop(replica, None)

    def _check_sidecar(self, sidecar):
        status = sidecar.scanner.status()
        if sidecar.running and status.complete:
            # Each check of the node decides again which kinds are the sidecar's.
            own = [x for x in self._overdue() if x.raylet is sidecar.raylet]
            if "stale-lease" in status.policy.delegated:
                own = [process for process in own if not process.exists]
            self._require_shown(own, _shown(sidecar.findings(), [status]), "a sidecar's /findings")

    def _at_a_write(self, resource, body):
        if resource is REPORTS and kuberay.condition(body, "Inspected")["status"] == "True":
            status = body["status"]
            pending = [each["finding"] for each in status.get("pendingKills", ())]
            shown = [
                (x["nodeID"], x["subject"], x["resources"]) for x in [*status["findings"], *pending]
            ]
            ghosts = [x for x in self._overdue(REPORT_LAG + SIDECAR_LAG) if not x.exists]
            others = [x for x in self._overdue(REPORT_LAG) if x.exists]
            self._require_shown(ghosts + others, shown, "the report")

    # Once the faults have stopped

    @property
    def has_converged(self):
        platform, report = self.platform, self.platform.report
        # The requests that keep nodes exposed have no actor, so their advice rightly stays
        # reported.
        stale = (key for key, raylet in platform.ray.raylets.items() if raylet.load.queued)
        advice = {("stale-request", node_id) for node_id in stale}
        return (
            not any(process.alive for process in platform.stories.leaked_at)
            and platform.leader is not None
            and platform.leader.findings()["complete"]
            and platform.condition("Inspected").get("reason") == "AllNodesInspected"
            and {(each["kind"], each["nodeID"]) for each in report["findings"]} <= advice
            and not report.get("pendingKills")
        )

    def check_at_the_end(self):
        self.require(self.has_converged, f"it has not converged: {self.platform.report}")
        for replica in self.platform.running_replicas:
            self.require(not replica.operator.why_not_live(), "a replica is not live")
        for record in self.platform.errors:
            injected = record.exc_info and isinstance(record.exc_info[1], InjectedBug)
            self.require(injected, f"an error was logged: {record.getMessage()} {record.exc_info}")
        leaks, groups = self.platform.stories.leaked_at, self.platform.ray.groups
        self.require(set(self.platform.ended_by_ray) <= set(leaks), "Ray has ended healthy work")
        live = {group.id for group in groups if group.state != "REMOVED"}
        self.require(live.isdisjoint(self.platform.ray.releases), "a live group is released")
        self._check_totals()

    def _check_totals(self):
        platform, totals = self.platform, Counter(self.platform.report["totals"])
        kills = platform.killed_by
        # A sidecar keeps its reaps in memory until the operator has asked for them.
        sidecars = {reaper for reaper in kills.values() if reaper not in platform.replicas}
        forgetful = {x for x in sidecars if not x.running or self.faults.results_may_be_lost}
        least = sum(reaper not in forgetful for reaper in kills.values())
        # A raylet's SIGKILL of a silent worker names no reaper, so every sender may count that
        # kill.
        unnamed = [x for x in self._senders if not platform.ray.dead.get(x.id)]
        most = len(kills) + sum(len(self._senders[x]) - (x in kills) for x in unnamed)
        # Every reaper that published a death or released a bundle may count it too. Ray may also
        # end the leak before any of them.
        others = len(platform.ended_by_ray) + len(platform.ray.releases)
        most += others * len(self._other_senders)
        reaps, unverified = totals["reaps"], totals["unverifiedReaps"]
        said = f"{reaps} reaps and {unverified} unverified, for {least} to {most} kills"
        self.require(least <= reaps + unverified and reaps <= most, f"the totals have {said}")
        if not self.faults.results_may_be_lost:
            named = [x for x in kills if x not in unnamed and kills[x] not in forgetful]
            self.require(len(named) <= reaps, f"a kill that Ray can vouch for is missing: {said}")
        # Each leak has one GPU. The tasks that a dump leaves out are one finding, and one reap.
        tasks = Counter(x.raylet for x in platform.ended_by_ray if x.raylet.cap < 129)
        gpus = reaps + sum(count - 1 for count in tasks.values())
        self.require(platform.report["reclaimedGPUs"] <= gpus, "more GPUs than were reaped")


def _shown(document, statuses):
    """List the node, subject and resources of each reported leak and of each pending kill."""
    leaks = (x for x in document["findings"] if x["outcome"] in LEAKING)
    kills = (kill.finding for each in statuses for kill in each.pending_kills)
    return [
        *((x["node_id"], x["subject"], x["resources"]) for x in leaks),
        *((x.node.id, x.subject, x.evidence.resources) for x in kills),
    ]


def _hidden(overdue, shown):
    """Return the ids of the leaks that no finding covers.

    On a node with unlisted workers, a finding may know only the amount that is lost. Each part of
    that amount can cover one leak. CPUs do not count, because a blocked task lends its CPUs out.
    """
    hidden = []
    for raylet in {leak.raylet: None for leak in overdue}:
        here = {subject: held for node_id, subject, held in shown if node_id == raylet.node.id}
        spare = added(here.get(subject, {}) for subject in (BALANCE, UNLISTED_TASKS))
        for leak in (x for x in overdue if x.raylet is raylet and x.id not in here):
            lost = {name: x for name, x in leak.resources.items() if name != "CPU"}
            if raylet.cap < 129 and spare and fits(lost, spare):
                spare = beyond(spare, lost)
            else:
                hidden.append(leak.id)
    return hidden
