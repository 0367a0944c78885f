"""Tests `ui` and `--output html` in Chromium, against a real API server.

No operator runs. The tests store the reports themselves.
"""

import json
import shutil
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect

from tests.kube.site import Site, cluster_spec
from tests.page import fleets
from tests.page.browser import accessibility_faults, figure
from tests.page.command import running_ui
from tests.support import chart, product
from tests.support.control_plane import MINIMAL_RAY_CRDS, ControlPlane
from tests.support.tiers import ROOT, program

CRDS = chart.CHART / "crds"
VIEWER = "viewer"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("page"), ray_crds=MINIMAL_RAY_CRDS) as started:
        started.install_crds(CRDS)
        yield started


@pytest.fixture
def site(plane, tmp_path):
    return Site(plane, tmp_path)


def store_reports(site, age=0):
    then = time.time() - age
    account = fleets.troubled_account(then)
    finding = fleets.stale_lease(then, account.nodes[0].node.pod)
    site.plane.apply(
        fleets.gpu_report(site.namespace, "finetune", account, then),
        fleets.lease_report(site.namespace, "finetune", then, [finding]),
    )


def store_usage(site):
    site.plane.apply(*fleets.usage_records(site.namespace, [("ray", "H100", 8)], time.time(), 3))


def let_the_viewer_read(site):
    reports = "--resource=gpureports,gpuusages,leasereports"
    site.kubectl("create", "role", VIEWER, "--verb=list", reports)
    account = f"--serviceaccount={site.namespace}:{VIEWER}"
    site.kubectl("create", "rolebinding", VIEWER, f"--role={VIEWER}", account)


def as_admin(site):
    return environment(site.plane.kubeconfig)


def environment(kubeconfig):
    """With these intervals, the page reads again after a second."""
    often = {f"LEASE_REAPER_{each}_INTERVAL_SECONDS": "1" for each in ("GPU_REPORT", "USAGE")}
    return {"KUBECONFIG": str(kubeconfig), **often}


def heading(tab, text):
    return tab.get_by_role("heading", name=text, level=2)


def test_from_missing_crds_to_a_current_report_each_page_says_what_to_do(site, tab):
    site.kubectl("delete", "--filename", CRDS)
    with running_ui("-n", site.namespace, env=as_admin(site)) as link:
        try:
            tab.goto(link)
            expect(heading(tab, "The operator's CRDs are not installed")).to_be_visible()
            expect(tab.get_by_text("kubectl apply --server-side")).to_be_visible()
            assert accessibility_faults(tab) == []
        finally:
            site.plane.install_crds(CRDS)
        expect(heading(tab, "No Ray clusters")).to_be_visible()
        expect(tab.locator(".tiles")).to_have_count(0)

        site.create("RayCluster", "finetune", cluster_spec())
        expect(heading(tab, "No operator is reporting")).to_be_visible()
        expect(tab.locator("#clusters")).to_contain_text("No report")
        expect(figure(tab, "leaked")).to_have_text("?")

        store_reports(site, age=2 * fleets.HOUR)
        expect(tab.locator("#attention")).to_contain_text("The report is stale: it is 2h old")
        expect(figure(tab, "uninspected")).to_have_text("48")
        expect(figure(tab, "busy")).to_have_text("?")

        store_reports(site)
        expect(figure(tab, "leaked")).to_have_text("1")
        expect(tab.locator("#content .banner")).to_have_count(0)

        tab.get_by_role("link", name="Usage").click()
        expect(heading(tab, "No history yet")).to_be_visible()
        store_usage(site)
        expect(heading(tab, "GPU-hours a day")).to_be_visible()


def test_a_viewer_sees_only_with_rights_and_a_login_and_sends_nothing_but_lists(site, tab):
    store_reports(site)
    site.kubectl("create", "serviceaccount", VIEWER)
    kubeconfig = site.folder / "kubeconfig"
    shutil.copy(site.plane.service_account_kubeconfig(site.namespace, VIEWER), kubeconfig)
    with running_ui(env=environment(kubeconfig)) as link:
        tab.goto(link)
        expect(heading(tab, "You do not have the right to see this")).to_be_visible()
        expect(tab.get_by_text("The role view is enough")).to_be_visible()
        let_the_viewer_read(site)
        expect(figure(tab, "leaked")).to_have_text("1")

        # The token dies with its ServiceAccount.
        site.kubectl("delete", "serviceaccount", VIEWER)
        expect(heading(tab, "Your Kubernetes login has expired")).to_be_visible()
        assert "notebook" not in tab.content()
        assert product.token_in(kubeconfig) not in tab.content()
        site.kubectl("create", "serviceaccount", VIEWER)
        renewed = site.plane.service_account_kubeconfig(site.namespace, VIEWER).read_text()
        # The user has also switched to another context meanwhile.
        kubeconfig.write_text(json.dumps(json.loads(renewed) | {"current-context": "another"}))
        tab.get_by_role("link", name="1 GPU leaked").click()
        expect(tab.locator("details:target code")).to_contain_text("--context=test")
    requests = site.plane.requests_by(site.namespace, VIEWER)
    sent = {(each["verb"], each["objectRef"]["namespace"]) for each in requests}
    assert sent == {("list", site.namespace)}


def test_the_page_outlasts_an_api_server_that_goes_away_and_comes_back(site, tab):
    store_reports(site)
    with running_ui("finetune", "-n", site.namespace, env=as_admin(site)) as link:
        tab.goto(link)
        expect(tab.get_by_role("heading", level=1)).to_have_text("finetune")
        site.plane.stop_api_server()
        try:
            expect(heading(tab, "The Kubernetes API server does not answer")).to_be_visible()
            expect(tab.get_by_text("What follows was read")).to_be_visible()
            expect(figure(tab, "leaked")).to_have_text("1")
        finally:
            site.plane.start_api_server()
        expect(tab.locator("#content .banner")).to_have_count(0)
        expect(figure(tab, "leaked")).to_have_text("1")


def test_the_files_of_gpus_and_usage_have_the_figures_of_their_json(site, tab, tmp_path):
    store_reports(site)
    store_usage(site)

    def run(*words):
        done = product.run(*words, "-n", site.namespace, env=as_admin(site))
        assert done.returncode == 0, done.stderr
        return done.stdout

    def open_file(*words):
        file = tmp_path / f"{words[0]}.html"
        file.write_text(run(*words, "--output=html"))
        tab.goto(file.as_uri())

    tab.context.set_offline(True)
    open_file("gpus")
    totals = json.loads(run("gpus", "--output=json"))["gpus"]
    for state in ("busy", "idle", "leaked", "free"):
        expect(figure(tab, state)).to_have_text(str(totals[state]))
    tab.get_by_role("link", name="1 GPU leaked").click()
    expect(tab.get_by_role("heading", name="Evidence")).to_be_visible()

    usage = "usage", "--by=user", "--since=3d", "--price=H100=3.5"
    open_file(*usage)
    expect(tab.get_by_role("columnheader", name="Idle cost")).to_be_visible()
    with tab.expect_download() as download:
        tab.get_by_role("link", name="Download CSV").click()
    # The later columns have the missing time, which grows.
    files = download.value.path().read_text(), run(*usage, "--output=csv")
    ours, theirs = ([line.split(",")[:10] for line in each.splitlines()] for each in files)
    assert ours == theirs


# Both need the package index.
@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_serves_the_page(site, tab, tmp_path, monkeypatch, source):
    # As in the Makefile, uv trusts the system's certificates.
    monkeypatch.setenv("UV_NATIVE_TLS", "1")
    uv, venv = program("install", "uv", "../.venv"), tmp_path / "venv"
    if source == "wheel":
        # This builds the sdist, and then the wheel from that.
        subprocess.run([uv, "build", "--quiet", "--out-dir", tmp_path, ROOT], check=True)
        [package] = tmp_path.glob("*.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, venv], check=True)
    pins = "--constraint", ROOT / "requirements/runtime.txt"
    subprocess.run([uv, "pip", "install", "--quiet", "--python", venv, *pins, package], check=True)

    store_reports(site)
    command = [venv / "bin/lease-reaper"]
    with running_ui("-n", site.namespace, env=as_admin(site), command=command, cwd=venv) as link:
        tab.goto(link)
        expect(figure(tab, "leaked")).to_have_text("1")
        # The style sheet and the script are there too.
        expect(figure(tab, "leaked")).to_have_css("font-weight", "650")
        expect(tab.get_by_role("button", name="Pause")).to_be_visible()
