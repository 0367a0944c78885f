"""Decides whether a new pod gets the sidecar. If it does not, an annotation on the pod says why."""

import asyncio
import copy
import logging
import math
from collections import Counter

from pydantic.alias_generators import to_snake

from lease_reaper.controller.cache import Cache
from lease_reaper.inject import fields, identity
from lease_reaper.inject.amounts import other_amounts
from lease_reaper.inject.fields import ManifestError
from lease_reaper.inject.pod import Options, add_sidecar, sidecar_of
from lease_reaper.kube.api import CLUSTERS, LIMIT_RANGES, QUOTAS, Api, ApiError, Body, Resource
from lease_reaper.model.errors import UsageError
from lease_reaper.model.ray_container import ray_container
from lease_reaper.model.tuning import Tuning
from lease_reaper.raycluster.credentials import is_on
from lease_reaper.runtime import clock
from lease_reaper.settings import PREFIX, Settings
from lease_reaper.sidecar_contract import SIDECAR_LABEL, SKIPPED_ANNOTATION
from lease_reaper.webhook import obstacles, quotas

log = logging.getLogger(__name__)

# This is well below the webhook's own timeout, so that a slow read still leaves a reason on the
# pod.
_READ_TIMEOUT_SECONDS = 1.5
# How long a namespace gets no sidecars after one of its pods could not pull the sidecar's image.
_FAILED_PULL_PAUSE_SECONDS = 3600
# Distinguishes a sidecar that this webhook added from one that came with the pod's template.
_ADDED_ANNOTATION = "leasereaper.dev/sidecar-added-by-webhook"


def _options(settings: Settings) -> Options:
    """Build the sidecar's options from the operator's settings.

    An unknown sidecar setting is refused here, at startup. Otherwise every sidecar would refuse it,
    and Ray's pods would never become ready.
    """
    if not (settings.image and settings.operator_url):
        raise UsageError(f"The webhook needs {PREFIX}IMAGE and {PREFIX}OPERATOR_URL.")
    env = {}
    for name, seconds in settings.webhook_sidecar_settings.items():
        field = Settings.model_fields.get(to_snake(name))
        if not (field and name.endswith("Seconds") and field.annotation is float):
            raise UsageError(f"{name} is not a grace or an interval. See docs/configuration.md.")
        env[PREFIX + to_snake(name).upper()] = str(seconds)
    if settings.user_key != Tuning.user_key:
        env[f"{PREFIX}USER_KEY"] = settings.user_key
    cpu, memory, uid = settings.sidecar_cpu, settings.sidecar_memory, settings.webhook_ray_uid
    return Options(settings.image, settings.operator_url, cpu, memory, uid=uid, env=env)


def _record_skip(pod: Body, why: str) -> None:
    log.info("A new pod in %s gets no sidecar. %s", pod["metadata"]["namespace"], why)
    fields.ensured(pod["metadata"], "annotations")[SKIPPED_ANNOTATION] = why


class Admission:
    """Changes new Ray pods. It only reads from the API server, so a dry run is handled the same."""

    def __init__(self, api: Api, cache: Cache, settings: Settings) -> None:
        self._api = api
        self._cache = cache
        self._settings = settings
        self._options = _options(settings)
        self._failed_pulls: dict[str, float] = {}

    async def admit(self, pod: Body) -> Body:
        """Return the pod as it should be, as a merge patch in which None removes a field.

        The API server calls a second time if another webhook has changed the pod since the first
        call.
        """
        pod = copy.deepcopy(pod)
        labels = pod["metadata"].get("labels") or {}
        annotations = pod["metadata"].get("annotations") or {}
        # Skip KubeRay's Redis clean-up pod, which is a copy of the head with another node type.
        if labels.get("ray.io/node-type") not in ("head", "worker"):
            return pod
        ray, sidecar = ray_container(pod["spec"]), sidecar_of(pod["spec"])
        self._tune_the_raylet(ray)
        if SKIPPED_ANNOTATION in annotations:
            return pod
        if SIDECAR_LABEL not in labels:
            return await self._add_sidecar(pod)
        if sidecar and _ADDED_ANNOTATION in annotations:
            identity.match_ray(pod, ray, sidecar, self._options.default_user)
        elif sidecar:
            await self._fit_the_templates_sidecar(pod, sidecar)
        return pod

    async def _add_sidecar(self, pod: Body) -> Body:
        try:
            changed = self._with_sidecar(pod)
            why = self._obstacle_in_pod(pod) or await self._obstacle_in_cluster(pod, changed)
        except ManifestError as error:
            why = f"{error}."
        if not why:
            return changed
        _record_skip(pod, why)
        return pod

    async def _fit_the_templates_sidecar(self, pod: Body, sidecar: Body) -> None:
        """Fit a sidecar that `inject` added to the namespace's LimitRanges, which it cannot see.

        This undoes the defaults that a LimitRange gave the sidecar, such as GPUs. If a LimitRange
        would then refuse the pod, the sidecar is removed.
        """
        resources = fields.ensured(sidecar, "resources")
        for bound, amounts in other_amounts(pod["spec"]).items():
            fields.ensured(resources, bound).update(amounts)
        try:
            async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
                ranges = await self._listed(LIMIT_RANGES, pod)
        except (ApiError, TimeoutError):
            # At worst the API server refuses the pod, and KubeRay creates it again.
            return
        if why := next(quotas.in_limit_ranges(ranges, pod["spec"]), None):
            pod["spec"]["initContainers"].remove(sidecar)
            pod["metadata"]["labels"][SIDECAR_LABEL] = None
            _record_skip(pod, why)
            pod["metadata"]["annotations"][identity.SIDECAR_APPARMOR_ANNOTATION] = None

    async def follow_image_pulls(self) -> None:
        """Record the namespaces in which a pod cannot pull the sidecar's image.

        Checking at admission would be too late, because the stuck pod is deleted before its
        replacement is created.
        """
        while True:
            for pod in self._cache.pods.items.values():
                if pod.waits_for_sidecar_image:
                    self._failed_pulls[pod.namespace] = clock.now()
            await asyncio.sleep(1)

    def _tune_the_raylet(self, ray: Body) -> None:
        """Set the variables that control the raylet's dump, unless the user may have set them.

        A container with `envFrom` is left alone. Our value would override one from there, and the
        webhook cannot see those.
        """
        period = round(self._settings.webhook_dump_period_seconds * 1000)
        wanted = {
            "RAY_worker_max_resource_analysis_iteration": self._settings.webhook_worker_cap,
            "RAY_debug_dump_period_milliseconds": period,
        }
        given = {each["name"] for each in ray.get("env") or ()}
        for name, value in wanted.items():
            if value and name not in given and not ray.get("envFrom"):
                fields.put(ray, "env", {"name": name, "value": str(value)})

    def _with_sidecar(self, pod: Body) -> Body:
        changed = copy.deepcopy(pod)
        ray = ray_container(changed["spec"])
        env = {each["name"]: each.get("value") for each in ray.get("env") or ()}
        tokens = is_on(env.get("RAY_ENABLE_K8S_TOKEN_AUTH"))
        add_sidecar(changed, ray, self._options, kubernetes_tokens=tokens)
        fields.ensured(changed["metadata"], "annotations")[_ADDED_ANNOTATION] = "true"
        return changed

    def _obstacle_in_pod(self, pod: Body) -> str | None:
        """A reason not to add the sidecar that is known without calling the API server."""
        failed = self._failed_pulls.get(pod["metadata"]["namespace"], -math.inf)
        if clock.now() - failed < _FAILED_PULL_PAUSE_SECONDS:
            return "A pod of this namespace could not pull the sidecar's image in the last hour."
        return next(obstacles.in_pod(pod["spec"], self._settings.webhook_pull_secrets), None)

    async def _obstacle_in_cluster(self, pod: Body, changed: Body) -> str | None:
        """A reason not to add the sidecar, from the RayCluster, a LimitRange or a ResourceQuota."""
        namespace, labels = pod["metadata"]["namespace"], pod["metadata"]["labels"]
        try:
            async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
                cluster, ranges, limits = await asyncio.gather(
                    self._api.get(CLUSTERS, namespace, labels.get("ray.io/cluster") or "-"),
                    self._listed(LIMIT_RANGES, pod),
                    self._listed(QUOTAS, pod),
                )
        except (ApiError, TimeoutError) as error:
            cause = str(error) or "The API server is slow."
            return f"It is not known whether a sidecar fits. {cause}"
        to_come = quotas.pods_to_come(cluster, self._groups(cluster, pod)) if cluster else []
        found = (
            *obstacles.in_cluster(cluster or {}),
            *quotas.in_limit_ranges(ranges, changed["spec"]),
            *quotas.in_quotas(limits, pod["spec"], changed["spec"], to_come),
        )
        return next(iter(found), None)

    async def _listed(self, resource: Resource, pod: Body) -> list[Body]:
        return [each async for each in self._api.list(resource, pod["metadata"]["namespace"])]

    def _groups(self, cluster: Body, pod: Body) -> Counter[str | None]:
        """Count the pods of each worker group, including the new pod."""
        uid, pods = cluster["metadata"]["uid"], self._cache.pods.items.values()
        groups = Counter(each.group for each in pods if each.cluster_uid == uid)
        groups[pod["metadata"]["labels"].get("ray.io/group")] += 1
        return groups
