import re
import subprocess
from pathlib import Path

from tests.support.chart import CHART
from tests.support.tiers import ROOT, program

CASES = Path(__file__).with_name("alerts.yaml")


def test_the_rules_pass_their_cases():
    subprocess.run([program("Prometheus", "promtool"), "test", "rules", CASES], check=True)


def test_each_alert_has_a_case_and_a_runbook_entry():
    alerts = set(re.findall(r"alert: (\w+)", (CHART / "files/alerts.yaml").read_text()))
    assert len(alerts) == 6
    assert set(re.findall(r"alertname: (\w+)", CASES.read_text())) == alerts
    assert set(re.findall(r"## (\w+)", (ROOT / "docs/runbook.md").read_text())) == alerts
