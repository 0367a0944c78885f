"""Which annotation counts, where several objects have one."""

import pytest

from lease_reaper.kube.annotations import without_kuberays_copies
from lease_reaper.kube.precedence import HELM, Annotated, decide
from lease_reaper.model.policy import Mode

MODE, PAUSE = "leasereaper.dev/mode", "leasereaper.dev/paused-until"


def decided(cluster, owner, namespace, helm):
    def annotated(name, mode):
        return Annotated(name, mode if isinstance(mode, dict) else {MODE: mode} if mode else {})

    above = [annotated("namespace", namespace)]
    return decide(annotated("owner", owner), above, annotated("cluster", cluster), Mode(helm))


@pytest.mark.parametrize(
    ("cluster", "owner", "namespace", "helm", "mode", "source"),
    [
        (None, None, None, "enforce", None, HELM),
        (None, None, "audit", "enforce", "audit", "namespace"),
        (None, "enforce", "off", "audit", "enforce", "owner"),
        ("audit", "enforce", None, "audit", "audit", "cluster"),
        ("off", None, "enforce", "audit", "off", "cluster"),
        ("audit", None, None, "enforce", "audit", "cluster"),
        # A stop never loosens.
        ("audit", "off", None, "audit", "off", "owner"),
        ("audit", None, None, "off", None, HELM),
        ("enforce", None, None, "audit", None, HELM),
        # What cannot be read may have been meant as a stop.
        ("adit", "enforce", None, "audit", "audit", "cluster"),
        (None, "enforce", {PAUSE: "tomorrow"}, "audit", "audit", "namespace"),
    ],
)
def test_the_nearest_mode_applies_unless_another_object_stops_kills(
    cluster, owner, namespace, helm, mode, source
):
    decision = decided(cluster, owner, namespace, helm)
    assert (decision.annotations.mode, decision.mode_source) == (mode, source)


@pytest.mark.parametrize("name", ["cluster", "owner", "namespace"])
def test_the_longest_pause_holds_wherever_it_is(name):
    short = {PAUSE: "1970-01-01T00:00:01Z"}
    given = {"cluster": short, "owner": short, "namespace": short}
    decision = decided(**given | {name: {PAUSE: "1970-01-01T00:01:00Z"}}, helm="enforce")
    assert (decision.annotations.paused_until, decision.paused_by) == (60, name)


def test_an_ignored_annotation_is_reported_with_the_object_to_put_it_on():
    decision = decided("enforce", None, {"leasereaper.dev/token-secret": "a"}, "audit")
    assert decision.annotations.token_secret == ""
    assert decision.ignored == (
        "leasereaper.dev/token-secret on namespace is ignored. Put it on owner.",
        "leasereaper.dev/mode=enforce on cluster is ignored. Put it on owner.",
    )


@pytest.mark.parametrize(
    ("managers", "counts"),
    [
        ({"kuberay-operator": False}, False),
        ({"a-fork-of-kuberay": True}, False),
        ({"kuberay-operator": True, "argocd": False}, True),
        ({"kubectl-create": True}, True),
        ({}, True),
    ],
)
def test_only_what_kuberay_alone_has_written_is_a_copy(managers, counts):
    def entry(manager, has_set_the_owner):
        written = {"f:annotations": {".": {}, f"f:{MODE}": {}}}
        written |= {"f:ownerReferences": {}} if has_set_the_owner else {}
        return {"manager": manager, "fieldsV1": {"f:metadata": written}}

    entries = [entry(*each) for each in managers.items()]
    assert (
        bool(without_kuberays_copies({"annotations": {MODE: "off"}, "managedFields": entries}))
        == counts
    )
