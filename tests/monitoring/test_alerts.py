import re
import subprocess
from pathlib import Path

from lease_reaper.kinds.registry import KINDS
from tests.support.chart import CHART
from tests.support.tiers import ROOT, program

CASES = Path(__file__).with_name("alerts.yaml")


def test_the_alert_rules_pass_their_cases():
    subprocess.run([program("Prometheus", "promtool"), "test", "rules", CASES], check=True)


def test_each_alert_has_a_case_and_a_runbook_entry():
    alerts = set(re.findall(r"alert: (\w+)", (CHART / "files/alerts.yaml").read_text()))
    assert len(alerts) == 11
    assert set(re.findall(r"alertname: (\w+)", CASES.read_text())) == alerts
    assert set(re.findall(r"## (\w+)", (ROOT / "docs/runbook.md").read_text())) == alerts


def test_blocked_work_alerts_for_every_kind_of_leak_and_for_no_advice():
    rules = (CHART / "files/alerts.yaml").read_text()
    [kinds] = re.findall(r'blocked_requests\{kind=~"(.*?)"', rules)
    assert set(kinds.split("|")) == {kind.name for kind in KINDS if not kind.is_advice}


def test_the_alert_for_advice_leaves_out_only_the_kinds_that_have_another_alert():
    rules = (CHART / "files/alerts.yaml").read_text()
    [kinds] = re.findall(r'blocked_requests\{kind!~"(.*?)"', rules)
    leaks = {kind.name for kind in KINDS if not kind.is_advice}
    assert set(kinds.split("|")) == {"starved-gpu", *leaks}
