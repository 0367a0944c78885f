"""Tests the dashboard against Grafana's own schema, which is published as TypeScript types."""

import subprocess
from pathlib import Path

from tests.support.chart import CHART
from tests.support.tiers import TOOLS, program

FLAGS = ("--noEmit", "--strict", "--skipLibCheck", "--module", "preserve", "--target", "es2022")


def faults(dashboard, folder):
    modules = TOOLS / "grafana/node_modules"
    tsc = program("Grafana's schema", "tsc", "grafana/node_modules", inside=".bin")
    folder.mkdir()
    (folder / "node_modules").symlink_to(modules)
    types = Path(__file__).with_name("schema.ts").read_text()
    (folder / "check.ts").write_text(f"{types}\nconst dashboard: Dashboard = {dashboard};")
    done = subprocess.run([tsc, *FLAGS, "check.ts"], cwd=folder, capture_output=True, text=True)
    return done.returncode and done.stdout + done.stderr


def test_the_dashboard_fits_grafanas_schema_and_a_broken_dashboard_does_not(tmp_path):
    dashboard = (CHART / "files/dashboard.json").read_text()
    assert not faults(dashboard, tmp_path / "good")
    spoilt = dashboard.replace("stepAfter", "stairs", 1).replace("graphMode", "graphStyle", 1)
    found = faults(spoilt, tmp_path / "spoilt")
    assert "stairs" in found
    assert "graphStyle" in found
