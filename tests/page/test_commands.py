"""Tests of the next steps that the page offers."""

from types import SimpleNamespace

import pytest

from lease_reaper.page.commands import Commands
from lease_reaper.reports.display import Report
from tests.views.test_stored_reports import load


@pytest.mark.parametrize("a_proof_was_wrong", [False, True])
def test_nobody_is_told_to_reap_after_a_wrong_proof(a_proof_was_wrong):
    leases = Report.read(load("v1alpha1.json"))
    leases.status.totals.would_be_reaps = {"healthy": int(a_proof_was_wrong)}
    leak = {"kind": "stale-lease", "outcome": "would-reap"}
    finding = leases.status.findings[0].model_copy(update=leak)
    scope = SimpleNamespace(address="head:6379", context=None, kubeconfig=None)
    cluster = SimpleNamespace(kind="RayCluster", report=leases, leases=leases)
    step = str(Commands(scope, cluster).for_finding(finding))
    assert ("--enforce" in step) != a_proof_was_wrong
    assert ("Do not reap it" in step) == a_proof_was_wrong
