"""The chart's webhook, called by a real API server that applies its own admission afterwards."""

import asyncio
import base64
import contextlib
import http.server
import json
import signal
import ssl
import threading
from datetime import UTC, datetime

import pytest
import trustme

from lease_reaper.demo.cluster import free_port
from lease_reaper.settings import Settings
from lease_reaper.sidecar_contract import SKIPPED_ANNOTATION
from lease_reaper.webhook import admission, certificates, server
from lease_reaper.webhook.admission import Admission
from tests.kube.site import CONTAINER, Site, cluster_spec
from tests.pods.release import injected
from tests.support import chart, kuberay
from tests.support.waiting import until

LABEL = "leasereaper.dev/inject"
CAP, PERIOD = "RAY_worker_max_resource_analysis_iteration", "RAY_debug_dump_period_milliseconds"
ONE = {"cpu": "1", "memory": "1Gi"}
GUARANTEED = {"resources": {"requests": ONE, "limits": ONE}}
GPU, PAGES, STORAGE = "nvidia.com/gpu", "hugepages-2Mi", "ephemeral-storage"
UNDECIDED = "It is not known whether a sidecar fits."
CONFIGURATION = f"mutatingwebhookconfiguration/{chart.NAME}"


@contextlib.contextmanager
def webhook(plane, folder):
    """The Service points at this machine, where the operator runs as a plain process."""
    site, port = Site(plane, folder), free_port()
    values = {"singleNamespaceInstall": False, "webhook": {"enabled": True, "dumpPeriodSeconds": 2}}
    objects = chart.render(values, namespace=site.namespace)
    objects = chart.of_kind(objects, "MutatingWebhookConfiguration", "Secret", "Service")
    chart.of_kind(objects, "Service")[0]["spec"] = {
        "type": "ExternalName",
        "externalName": "localhost",
    }
    for entry in chart.of_kind(objects, "MutatingWebhookConfiguration")[0]["webhooks"]:
        entry["clientConfig"]["service"]["port"] = port
    plane.apply(*objects)
    try:
        with site.operator(
            values, webhook_listen=f"127.0.0.1:{port}", webhook_certificates=folder
        ) as operator:
            operator.site, operator.port = site, port
            yield operator
    finally:
        plane.kubectl("delete", CONFIGURATION)


@pytest.fixture(scope="module")
def operator(plane, tmp_path_factory):
    with webhook(plane, tmp_path_factory.mktemp("webhook")) as started:
        yield started


class Team(Site):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.kubectl("label", "namespace", self.namespace, f"{LABEL}=enabled")
        self.cluster = self.create("RayCluster", "ray", cluster_spec())

    def start(self, *arguments, **options):
        """The webhook fails open within seconds. A pod that a stall left undecided is made anew."""

        def decided():
            quotas = self.plane.list("resourcequotas", self.namespace)
            pod = self.start_once(*arguments, **options)
            reason = pod["metadata"].get("annotations", {}).get(SKIPPED_ANNOTATION, UNDECIDED)
            if sidecar(pod) or not reason.startswith(UNDECIDED):
                return pod
            self.kubectl("delete", "pod", pod["metadata"]["name"])
            # No controller runs that would give its share back.
            for quota in quotas:
                self.plane.set_status("resourcequota", "team", quota["status"], self.namespace)
            return None

        return until(decided, "the webhook to decide", interval=0.5)

    def start_once(self, node_type="worker", ray=None, labels=None, annotations=None, **spec):
        metadata = {"labels": labels or {}, "annotations": annotations or {}}
        template = {"metadata": metadata, "spec": {"containers": [CONTAINER | (ray or {})], **spec}}
        return self.plane.apply(kuberay.pod_of(self.cluster, node_type, template))[0]

    def start_injected(self):
        """A pod of a template that `inject` has changed. The webhook must have seen it."""
        body = injected(kuberay.ray_object("RayCluster", "ray", cluster_spec()))
        pod = kuberay.pod_of(self.cluster, "head", body["spec"]["headGroupSpec"]["template"])
        dry_run = ("create", "--dry-run=server", "--output=json", "--filename=-")

        def admitted():
            done = self.kubectl(*dry_run, stdin=json.dumps(pod), check=False)
            return done.stdout and variables(made := json.loads(done.stdout)) and made

        return until(admitted, "the webhook to admit the pod", interval=0.5)

    def limit(self, kind, spec):
        metadata = {"name": "team", "namespace": self.namespace}
        self.plane.apply({"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec})
        if hard := spec.get("hard"):
            status = {"hard": hard, "used": dict.fromkeys(hard, "0")}
            self.plane.set_status(kind, "team", status, self.namespace)


@pytest.fixture
def team(plane, operator, tmp_path):
    return Team(plane, tmp_path)


def sidecar(pod):
    return next((x for x in pod["spec"].get("initContainers", ()) if "restartPolicy" in x), None)


def skipped(pod):
    assert sidecar(pod) is None
    return pod["metadata"]["annotations"][SKIPPED_ANNOTATION]


def variables(pod):
    return {each["name"]: each["value"] for each in pod["spec"]["containers"][0].get("env", ())}


def test_a_label_on_the_namespace_or_the_pod_adds_sidecars_to_heads_and_workers_only(team):
    head = team.start("head")
    assert (sidecar(head)["args"], head["spec"]["shareProcessNamespace"]) == (["sidecar"], True)
    assert variables(head) == {CAP: "10000", PERIOD: "2000"}
    untouched = [team.start_once("redis-cleanup"), team.start_once(labels={LABEL: "disabled"})]
    team.kubectl("label", "namespace", team.namespace, f"{LABEL}-")
    unlabelled = lambda: not variables(pod := team.start_once()) and pod  # noqa: E731
    untouched.append(until(unlabelled, "the label to go"))
    assert [(sidecar(pod), variables(pod)) for pod in untouched] == [(None, {})] * 3
    assert sidecar(team.start(labels={LABEL: "enabled"}))


def test_the_webhook_keeps_what_the_user_has_set(team):
    assert variables(team.start(ray={"env": [{"name": CAP, "value": "3"}]}))[CAP] == "3"
    assert variables(team.start(ray={"envFrom": [{"configMapRef": {"name": "ray"}}]})) == {}
    own = {"name": "lease-reaper", "image": "mine", "restartPolicy": "Always"}
    pod = team.start(labels={"leasereaper.dev/sidecar": "true"}, initContainers=[own])
    assert sidecar(pod)["image"] == "mine"
    root = team.start(annotations={"leasereaper.dev/ray-user": "0"})
    assert sidecar(root)["securityContext"]["runAsUser"] == 0


def test_a_guaranteed_pod_stays_so_under_a_quota_and_the_restricted_level(team):
    team.kubectl(
        "label", "namespace", team.namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    team.limit("ResourceQuota", {"hard": {"limits.cpu": "2300m"}})
    context = {"runAsNonRoot": True, "runAsUser": 1000680000, "allowPrivilegeEscalation": False}
    context |= {"capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}}
    first, second = (team.start(ray={**GUARANTEED, "securityContext": context}) for _ in range(2))
    assert sidecar(first)["securityContext"]["runAsUser"] == 1000680000
    assert first["status"]["qosClass"] == "Guaranteed"
    assert skipped(second) == "The ResourceQuota team has too little limits.cpu to spare."


def test_a_heads_sidecar_does_not_take_the_room_of_a_worker_that_is_still_to_come(team):
    template = {"spec": {"containers": [CONTAINER | {"resources": {"limits": ONE}}]}}
    group = {
        "groupName": "gpu",
        "replicas": 2,
        "minReplicas": 0,
        "maxReplicas": 2,
        "template": template,
    }
    team.create("RayCluster", "ray", cluster_spec(workerGroupSpecs=[group]))
    team.limit("ResourceQuota", {"hard": {"memory": "3Gi"}})
    assert "too little memory" in skipped(team.start("head", GUARANTEED))


@pytest.mark.parametrize(
    "rule", [{"type": "Container", "min": {"cpu": "500m"}}, {"type": "Pod", "max": {"cpu": "1"}}]
)
def test_a_pod_gets_no_sidecar_if_a_limitrange_rules_it_out(team, rule):
    team.limit("LimitRange", {"limits": [rule]})
    assert "LimitRange team" in skipped(team.start(ray=GUARANTEED))


@pytest.mark.parametrize("field", ["max", "default"])
@pytest.mark.parametrize("start", [Team.start, Team.start_injected])
def test_a_limitrange_gives_the_sidecar_none_of_its_large_defaults(team, start, field):
    large = {GPU: "8", "example.com/nic": "2", PAGES: "4Gi", STORAGE: "500Gi", **ONE}
    team.limit("LimitRange", {"limits": [{"type": "Container", field: large}]})
    pod = start(team)
    small = {GPU: "0", "example.com/nic": "0", PAGES: "0", STORAGE: "512Mi"}
    small |= {"cpu": "200m", "memory": "192Mi"}
    assert sidecar(pod)["resources"] == {"requests": small, "limits": small}
    assert pod["spec"]["containers"][0]["resources"]["limits"] == large


@pytest.mark.parametrize(
    "rule",
    [
        {"min": {GPU: "1"}, "max": {GPU: "8"}},
        {"maxLimitRequestRatio": {GPU: "1"}, "max": {GPU: "8"}},
        {"min": {STORAGE: "10Gi"}},
    ],
)
def test_a_pod_gets_no_sidecar_if_a_limitrange_requires_a_large_amount(team, rule):
    team.limit("LimitRange", {"limits": [{"type": "Container", **rule}]})
    [resource] = next(iter(rule.values()))
    reason = f"The LimitRange team rules out the sidecar's {resource}."
    assert skipped(team.start()) == reason
    from_a_template = team.start_injected()
    assert skipped(from_a_template) == reason
    assert "leasereaper.dev/sidecar" not in from_a_template["metadata"]["labels"]
    until(lambda: reason in str(team.report()), "the report to say why")


def test_the_sidecar_does_not_take_a_quotas_last_storage(team):
    team.limit("ResourceQuota", {"hard": {f"requests.{STORAGE}": "10Gi"}})
    assert sidecar(team.start())
    assert STORAGE in skipped(team.start(ray={"resources": {"requests": {STORAGE: "10Gi"}}}))


def test_rays_container_is_found_behind_a_meshs_proxy(team):
    proxy = {"name": "linkerd-proxy", "image": "proxy", "securityContext": {"runAsUser": 2102}}
    env = {"KUBERAY_GEN_RAY_START_CMD": "ray start", "RAY_ENABLE_K8S_TOKEN_AUTH": "true"}
    ray = CONTAINER | {"env": [{"name": name, "value": value} for name, value in env.items()]}
    ray["securityContext"] = {"runAsUser": 7}
    pod = team.start(containers=[proxy, ray], serviceAccountName="default")
    assert sidecar(pod)["securityContext"]["runAsUser"] == 7
    assert "RAY_ENABLE_K8S_TOKEN_AUTH" in str(sidecar(pod)["env"])
    assert [CAP in str(each) for each in pod["spec"]["containers"]] == [False, True]


UNCONFINED, LOCAL = {"type": "Unconfined"}, {"type": "Localhost", "localhostProfile": "ray"}
PRIVILEGED = {"privileged": True}


@pytest.mark.parametrize(
    ("pods", "rays", "annotated", "profile"),
    [
        ({}, {}, None, None),
        ({}, PRIVILEGED, None, UNCONFINED),
        ({"appArmorProfile": {"type": "RuntimeDefault"}}, PRIVILEGED, None, UNCONFINED),
        ({}, PRIVILEGED, "runtime/default", UNCONFINED),
        ({}, PRIVILEGED | {"appArmorProfile": LOCAL}, None, LOCAL),
        ({}, {"appArmorProfile": UNCONFINED}, None, UNCONFINED),
        ({}, {}, "localhost/ray", LOCAL),
    ],
)
def test_the_sidecar_runs_under_rays_apparmor_profile(team, pods, rays, annotated, profile):
    key = "container.apparmor.security.beta.kubernetes.io/ray"
    annotations = {key: annotated} if annotated else {}
    pod = team.start(ray={"securityContext": rays}, securityContext=pods, annotations=annotations)
    assert sidecar(pod)["securityContext"].get("appArmorProfile") == profile


def test_the_sidecar_has_rays_selinux_label(team):
    context = {"seLinuxOptions": {"level": "s0:c1,c2"}}
    assert sidecar(team.start(ray={"securityContext": context}))["securityContext"].items() >= (
        context.items()
    )


@contextlib.contextmanager
def later_webhook(team, patch):
    """Applies a JSON patch to each new pod of the team. Its name puts it after the chart's."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            response = {"uid": review.pop("request")["uid"], "allowed": True}
            response |= {"patchType": "JSONPatch", "patch": encoded(json.dumps(patch).encode())}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(review | {"response": response}).encode())

    def encoded(content):
        return base64.b64encode(content).decode()

    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.socket = context.wrap_socket(listener.socket, server_side=True)
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        url = f"https://127.0.0.1:{listener.server_port}"
        pods = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
        entry = {
            "name": "policy.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"url": url, "caBundle": encoded(authority.cert_pem.bytes())},
            "rules": [pods | {"operations": ["CREATE"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": team.namespace}},
        }
        kind = {"apiVersion": "admissionregistration.k8s.io/v1"}
        kind["kind"] = "MutatingWebhookConfiguration"
        team.plane.apply(kind | {"metadata": {"name": "z-policy"}, "webhooks": [entry]})
        try:
            yield
        finally:
            team.kubectl("delete", "mutatingwebhookconfiguration/z-policy")
            listener.shutdown()


def test_the_sidecar_follows_a_uid_that_a_later_webhook_gives_the_pod(team):
    patch = [
        {"op": "add", "path": "/spec/securityContext/runAsUser", "value": 5000},
        {"op": "add", "path": "/spec/initContainers/0/image", "value": "mirror/reaper"},
    ]

    def followed():
        context = sidecar(pod := team.start())["securityContext"]
        return (context["runAsUser"], context["runAsGroup"]) == (5000, 0) and pod

    with later_webhook(team, patch):
        pod = until(followed, "the sidecar to have Ray's new uid", interval=0.5)
    assert sidecar(pod)["image"] == "mirror/reaper", "what the other webhook did must stay"


def test_a_pod_that_cannot_take_a_sidecar_still_starts_and_the_report_says_why(team):
    reasons = {
        "hostPID": {"hostPID": True},
        "shareProcessNamespace to false": {"shareProcessNamespace": False},
        "Linux": {"nodeSelector": {"kubernetes.io/os": "windows"}},
        "port": {"ray": {"ports": [{"containerPort": 8091}]}},
        "container named": {"ray": {"name": "lease-reaper"}},
        "own resources": {"resources": {"limits": ONE}},
        "UID:GID": {"annotations": {"leasereaper.dev/ray-user": "root"}},
    }
    for words, spec in reasons.items():
        assert words in skipped(team.start(**spec))
    again = skipped(team.start(hostPID=True))
    team.start()

    def counts():
        found = (team.report() or {}).get("status", {}).get("sidecars", {})
        return found.get("pods") == 9 and found

    found = until(counts, "the report")
    assert (found["injected"], found["inspecting"]) == (1, 0)
    assert found["skipped"][0] == {"reason": again, "pods": 2}


def test_after_kuberay_has_had_a_pod_refused_the_next_gets_no_sidecar(team):
    failure = {"type": "ReplicaFailure", "status": "True", "reason": "FailedCreateHeadPod"}
    failure |= {"message": "No such registry.", "lastTransitionTime": "2027-01-01T00:00:00Z"}
    team.plane.set_status("raycluster", "ray", {"conditions": [failure]}, team.namespace)
    assert skipped(team.start("head")).endswith("No such registry.")


def test_after_a_failed_image_pull_the_namespaces_pods_get_no_sidecar(team):
    status = {"name": "lease-reaper", "state": {"waiting": {"reason": "ImagePullBackOff"}}}
    name = team.start()["metadata"]["name"]
    team.plane.set_status("pod", name, {"initContainerStatuses": [status]}, team.namespace)
    until(lambda: not sidecar(team.start()), "the failure to be seen", interval=0.5)
    until(lambda: "cannot be pulled" in str(team.report()), "the report")
    team.kubectl("delete", "pods", "--all")
    assert "could not pull" in skipped(team.start())


def test_a_frozen_webhook_holds_no_pod_back(team, operator):
    assert sidecar(team.start())
    operator.process.send_signal(signal.SIGSTOP)
    try:
        assert sidecar(team.start_once("head")) is None
    finally:
        operator.process.send_signal(signal.SIGCONT)


@pytest.mark.looptime
async def test_a_slow_api_server_is_named_on_the_pod():
    class Hung:
        async def get(self, *_):
            await asyncio.Event().wait()

        async def list(self, *_):
            yield await self.get()

    settings = Settings(image="reaper", operator_url="http://operator")
    metadata = {"namespace": "team", "labels": {"ray.io/node-type": "head"}}
    pod = {"metadata": metadata, "spec": {"containers": [CONTAINER]}}
    admitted = await Admission(Hung(), None, settings).admit(pod)
    assert skipped(admitted) == f"{UNDECIDED} The API server is slow."


def test_the_sidecars_read_the_same_key_for_a_jobs_user_as_the_operator():
    settings = Settings(image="reaper", operator_url="http://operator", user_key="submitter")
    assert admission._options(settings).env == {"LEASE_REAPER_USER_KEY": "submitter"}


async def test_a_bug_in_the_webhook_denies_no_pod(caplog):
    patch = {}
    await server.pod_created(body={}, patch=patch, memo=None)
    assert (patch, "left a pod as it was" in caplog.text) == ({}, True)


def test_an_old_certificate_is_renewed_and_trusted_before_it_is_served(team, operator):
    def served():
        with contextlib.suppress(OSError):
            return ssl.get_server_certificate(("127.0.0.1", operator.port)).encode()

    site, first = operator.site, served()
    host, made = f"{chart.NAME}.{site.namespace}.svc", datetime.now(UTC) - certificates.RENEWAL
    old, key = (each.decode() for each in certificates._self_signed(host, made))
    site.secret(f"{chart.NAME}-webhook", **{"tls.crt": old, "tls.key": key, "ca.crt": old})
    new = until(lambda: (now := served()) != first and now, "a new certificate")
    entries = site.plane.get(*CONFIGURATION.split("/"))["webhooks"]
    bundles = {base64.b64decode(each["clientConfig"]["caBundle"]) for each in entries}
    assert bundles == {new + old.encode()}
    assert sidecar(team.start())
