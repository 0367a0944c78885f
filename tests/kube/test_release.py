"""`release` by name, through a real API server, on real Ray."""

import pytest

from tests.pods.laptop import POST_EVENTS, READ_REPORTS, RULES, log_in
from tests.support import product
from tests.support.kubelet import kubelet
from tests.support.local_ray import alive, until_ended
from tests.support.releasing import records, release_at_a_terminal


@pytest.mark.long
def test_release_by_name_obeys_the_stops_and_needs_an_event_with_the_users_name(site, ray):
    def arguments(*rights):
        login = log_in(site.plane, site.namespace, f"me{len(rights)}", [*RULES, *rights])
        return "raycluster/ray", "--actor", "model", "--kubeconfig", login

    def release(arguments):
        done = product.run("release", *arguments, "--yes")
        print(done.stdout, done.stderr)
        return done.returncode, done.stderr

    pid, allowed = ray.occupy("model", "max_restarts=-1"), arguments(READ_REPORTS, POST_EVENTS)
    with kubelet(site.plane, site.namespace):
        site.stand_for(ray, nodeName=site.namespace)
        code, said = release(arguments(READ_REPORTS))
        assert (code, 'cannot create resource "events"' in said) == (1, True)

        with site.operator({"dryRun": True}):
            site.until_condition("ManualReapsHeld", "DryRun")
        code, said = release(allowed)
        assert (code, "Helm value dryRun" in said) == (1, True)
        with site.operator():
            site.until_condition("ManualReapsHeld", "Allowed")

        def pause():
            site.annotate(paused_until="2999-01-01T00:00:00Z")

        code, said = release_at_a_terminal(allowed, {}, "y\n", meanwhile=pause)
        assert (code, "Kills are paused" in said, alive(pid)) == (1, True, True)
        site.annotate(paused_until=None)
        assert release(allowed) == (0, "")

    until_ended(pid)
    user = f"system:serviceaccount:{site.namespace}:me2"
    reasons = ["ReleaseRequested", "ReleaseAbandoned", "ReleaseRequested", "Released"]
    assert [(each["reason"], each["user"]) for each in records(ray)] == [(x, user) for x in reasons]
    events = [x for x in site.plane.list("events", site.namespace) if "Release" in x["reason"]]
    assert sorted(each["reason"] for each in events) == sorted(reasons)
    assert all(x["message"].startswith(f"Release by {user} of actor model") for x in events)
