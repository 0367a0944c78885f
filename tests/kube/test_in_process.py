"""The operator's parts, one at a time, against a real API server."""

import asyncio
import itertools
import time
from dataclasses import replace

import pytest

from lease_reaper.controller.cache import Cache
from lease_reaper.controller.election import Election
from lease_reaper.controller.events import EventRecorder
from lease_reaper.controller.informer import Informer
from lease_reaper.controller.policy import AnnotationPolicy
from lease_reaper.kube.annotations import Annotations
from lease_reaper.kube.api import ApiError
from lease_reaper.kube.credentials import OPERATOR, HeadPod
from lease_reaper.kube.objects import Cluster
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.policy import Mode
from lease_reaper.runtime import clock
from lease_reaper.settings import Settings
from tests.kube.site import ENFORCE, cluster_spec
from tests.support import kuberay

PEM = "-----BEGIN {}-----"


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def mounted(volume, **mount):
    mounts = [{"name": "files", "mountPath": "/etc/ray", **mount}]
    return {"volumeMounts": mounts, "volumes": [{"name": "files", **volume}]}


TOKEN_FILE = variables(RAY_AUTH_TOKEN_PATH="/etc/ray/token")
RENAMED = [{"key": "auth_token", "path": "token"}]
TLS = variables(
    RAY_USE_TLS="1",
    RAY_TLS_CA_CERT="/etc/ray/ca.crt",
    RAY_TLS_SERVER_CERT="/etc/ray/tls.crt",
    RAY_TLS_SERVER_KEY="/etc/ray/tls.key",
)


class TestCredentials:
    @pytest.fixture
    def credentials(self, site, api):
        site.secret("token", auth_token="first\n", TOKEN="second")
        site.secret("tls", **{key: PEM.format(key) for key in ("ca.crt", "tls.crt", "tls.key")})

        async def of(annotations=None, read_secrets=True, volumes=(), **container):
            spec = {"containers": [{"name": "ray", **container}], "volumes": volumes}
            metadata = {"namespace": site.namespace, "name": "head", "uid": "1"}
            reader = replace(OPERATOR, reads_secrets=read_secrets)
            head = HeadPod(api, {"metadata": metadata, "spec": spec}, reader)
            return await head.credentials(annotations or Annotations())

        return of

    async def test_a_token_is_found_where_the_head_finds_it(self, credentials):
        secret = {"secret": {"secretName": "token", "items": RENAMED}}
        projected = {"projected": {"sources": [{"secret": {"name": "token", "items": RENAMED}}]}}
        one_file = {"mountPath": "/etc/ray/token", "subPath": "TOKEN"}
        sources = [{"prefix": "RAY_AUTH_", "secretRef": {"name": "token"}}]
        cases = [
            ({"env": kuberay.token_from("token")}, "first"),
            ({"env": TOKEN_FILE, **mounted(secret)}, "first"),
            ({"env": TOKEN_FILE, **mounted(projected)}, "first"),
            (
                {"env": TOKEN_FILE, **mounted({"secret": {"secretName": "token"}}, **one_file)},
                "second",
            ),
            ({"envFrom": [*sources, {"secretRef": {"name": "absent"}}]}, "second"),
            ({"annotations": Annotations(token_secret="token/TOKEN")}, "second"),
            ({"env": variables(RAY_AUTH_MODE="disabled", RAY_AUTH_TOKEN="unused")}, None),
            ({}, None),
        ]
        assert [(await credentials(**pod)).token for pod, _ in cases] == [x for _, x in cases]

    async def test_tls_files_are_read_from_a_mounted_secret(self, credentials):
        tls = (await credentials(env=TLS, **mounted({"secret": {"secretName": "tls"}}))).tls
        assert (tls.authority, tls.key) == tuple(
            PEM.format(x).encode() for x in ("ca.crt", "tls.key")
        )

    async def test_the_error_names_the_missing_credential(self, credentials):
        from_secret = {"env": kuberay.token_from("token")}
        cases = [
            ({"env": TLS, **mounted({"emptyDir": {}})}, Cause.NEEDS_SIDECAR, "RAY_TLS_CA_CERT"),
            ({"env": variables(RAY_AUTH_MODE="token")}, Cause.NO_CREDENTIALS, "token-secret"),
            ({"env": kuberay.token_from("absent")}, Cause.NO_CREDENTIALS, "does not exist"),
            (
                {"annotations": Annotations(token_secret="tls")},
                Cause.NO_CREDENTIALS,
                "no key auth_token",
            ),
            ({**from_secret, "read_secrets": False}, Cause.NO_CREDENTIALS, "rbac.secrets"),
        ]
        for pod, cause, words in cases:
            with pytest.raises(ReadError, match=words) as raised:
                await credentials(**pod)
            assert raised.value.cause is cause

    async def test_a_serviceaccounts_token_is_never_sent_to_ray(self, site, credentials):
        secret = kuberay.secret("account", site.namespace, token="kubernetes")
        secret["metadata"]["annotations"] = {"kubernetes.io/service-account.name": "default"}
        site.plane.apply(secret | {"type": "kubernetes.io/service-account-token"})
        with pytest.raises(ReadError, match="is never sent to Ray"):
            await credentials(Annotations(token_secret="account/token"))


@pytest.mark.parametrize("target", ["raycluster/ray", "rayjob/job"])
async def test_the_mode_is_read_again_before_a_kill_whatever_the_watch_says(site, api, target):
    cache, job = Cache(), None
    if target == "rayjob/job":
        job = site.create("RayJob", "job", {"entrypoint": "true"}, ENFORCE)
        cache.owners["RayJob"].put(job)
    outdated = site.create("RayCluster", "ray", cluster_spec(), ENFORCE, job)
    cache.clusters.put(outdated)
    [cluster] = cache.clusters.items.values()
    leading = True
    source = AnnotationPolicy(cluster, api, cache, Settings(), lambda: leading)
    assert source.policy.hold is Hold.POLICY_UNKNOWN, "Its Namespace has not been read yet."
    await source.poll()

    site.annotate(target, mode="audit")
    assert (source.policy.mode, source.policy.hold) == (Mode.ENFORCE, None)
    await source.refresh()
    cache.clusters.apply(outdated, deleted=False)
    assert source.policy.mode is Mode.AUDIT
    leading = False
    assert source.policy.hold is Hold.NOT_LEADER


async def test_a_leader_that_cannot_renew_stops_before_another_starts(site, api, monkeypatch):
    seconds = [time.time()]
    monkeypatch.setattr(clock, "now", lambda: seconds[0])
    first, second = (Election(api, site.namespace, "lease", 15, lambda: None) for _ in range(2))
    await first._campaign()
    leaders = []
    for _ in range(20):
        await second._campaign()
        leaders.append((first.leads(), second.leads()))
        seconds[0] += 1
    assert leaders == [(True, False)] * 10 + [(False, False)] * 6 + [(False, True)] * 4
    await first._campaign()
    assert not first.leads()


async def test_an_event_whose_reply_is_lost_is_posted_once(site, api, monkeypatch, caplog):
    create = api.create

    async def lose_the_reply(resource, body):
        monkeypatch.setattr(api, "create", create)
        await create(resource, body)
        raise ApiError(None, "no answer in time")

    monkeypatch.setattr(api, "create", lose_the_reply)
    cluster, recorder = (
        Cluster.read(site.create("RayCluster", "ray", cluster_spec())),
        EventRecorder(api),
    )
    for message in ("One.", "Another.", "Another."):
        recorder.post(cluster, "LeakReaped", message)
    running = asyncio.create_task(recorder.run())
    await recorder.flush(120)
    running.cancel()
    posted = site.plane.list("events", site.namespace)
    assert sorted((x["count"], x["message"]) for x in posted) == [(1, "One."), (2, "Another.")]
    assert "dropped" not in caplog.text


async def test_a_watch_that_misses_changes_is_a_stall(site, api):
    cache = Cache()
    informer = Informer(
        api, lambda *_: asyncio.Event().wait(), cache, [site.namespace], interval=0.01
    )
    running = asyncio.create_task(informer.run())
    for number in itertools.takewhile(lambda _: not informer.stalled(), range(10)):
        site.create("RayCluster", f"ray-{number}", cluster_spec())
        while (site.namespace, f"ray-{number}") not in cache.clusters_by_name():
            cache.changed.clear()
            await cache.changed.wait()
        await api.serves(cache.clusters.resource)
    running.cancel()
    assert "rayclusters has stopped" in informer.stalled()
