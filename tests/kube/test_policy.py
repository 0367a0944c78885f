"""Where a cluster's mode comes from, and what people are told of it."""

from tests.kube.site import ENFORCE, cluster_spec
from tests.support.waiting import until

OFF = {"leasereaper.dev/mode": "off"}


def said(site, reason, name):
    def found():
        selector = f"--field-selector=reason={reason},involvedObject.name={name}"
        return [each["message"] for each in site.plane.list("events", site.namespace, selector)]

    return until(found, f"the Event {reason}", interval=0.5)


def test_the_owners_mode_overrides_kuberays_copy_but_not_audit_set_on_the_cluster(site):
    job = site.create("RayJob", "job", {"entrypoint": "true"}, ENFORCE)
    site.create("RayCluster", "job-1", cluster_spec(), OFF, job)
    with site.operator({"mode": "enforce"}):
        status = site.until_status("job-1", mode="enforce", modeSource="rayjob/job")
        assert status["owner"] == {"kind": "RayJob", "name": "job"}
        [notice] = said(site, "AnnotationIgnored", "job-1")
        assert notice.endswith(
            "made by KubeRay, and is ignored. To stop kills, annotate rayjob/job."
        )

        site.annotate("raycluster/job-1", mode="audit")
        held = site.until_condition("KillsHeld", "Audit", "job-1")["message"]
        assert held.endswith("remove leasereaper.dev/mode from raycluster/job-1.")
        change = "The mode is now audit, from raycluster/job-1. It was enforce."
        assert said(site, "ModeChanged", "job-1") == [change]

        site.annotate("rayjob/job", mode="dry-run")
        site.annotate("raycluster/job-1", mode="enforce")
        [warning] = said(site, "AnnotationIgnored,type=Warning", "job")
        assert warning.endswith("on raycluster/job-1 is ignored. Put it on rayjob/job.")
        site.until_status("job-1", mode="audit", modeSource="rayjob/job")

        site.annotate("rayjob/job", mode=None)
        site.until_status("job-1", mode="enforce", modeSource="the Helm value mode")
        # With its owner gone, nobody knows what was wanted.
        site.kubectl("delete", "rayjob/job")
        site.until_status("job-1", mode="audit")


def test_a_namespace_sets_the_mode_and_a_pause_under_roles_alone(site):
    namespace = f"namespace/{site.namespace}"
    site.annotate(namespace, mode="off")
    site.create("RayCluster", "ray", cluster_spec())
    site.create("RayCluster", "own", cluster_spec(), ENFORCE)
    with site.operator():
        site.until_status(mode="off", modeSource=namespace)
        site.until_condition("KillsHeld", "Enforcing", "own")
        assert site.event_reasons() == []
        site.annotate(namespace, mode="enforce", paused_until="2999-01-01T00:00:00Z")
        for name in ("ray", "own"):
            assert namespace in site.until_condition("KillsHeld", "Paused", name)["message"]

    with site.operator({"dryRun": True}):
        site.until_status(mode="audit", modeSource="the Helm value dryRun")
        assert "from the Helm value dryRun" in said(site, "ModeChanged", "own")[0]


def test_a_raycronjobs_annotations_reach_the_clusters_of_its_jobs(site):
    # KubeRay installs this CRD only with a feature gate.
    schema = {"openAPIV3Schema": {"type": "object"}}
    spec = {"group": "ray.io", "scope": "Namespaced"}
    spec |= {"names": {"kind": "RayCronJob", "plural": "raycronjobs"}}
    spec |= {"versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}]}
    crd = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    site.plane.apply({**crd, "metadata": {"name": "raycronjobs.ray.io"}, "spec": spec})
    until(lambda: site.kubectl("get", "raycronjobs", check=False).returncode == 0, "the CRD")

    metadata = {"name": "nightly", "namespace": site.namespace, "annotations": OFF}
    [cron] = site.plane.apply(
        {"apiVersion": "ray.io/v1", "kind": "RayCronJob", "metadata": metadata}
    )
    job = site.create("RayJob", "job", {"entrypoint": "true"}, owner=cron)
    site.create("RayCluster", "ray", cluster_spec(), owner=job)
    with site.operator({"mode": "enforce"}):
        site.until_status(mode="off", modeSource="raycronjob/nightly")
