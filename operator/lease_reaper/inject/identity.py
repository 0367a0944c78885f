"""Gives the sidecar the same Linux identity as Ray's container.

The sidecar reads Ray's processes through /proc and sends them signals. For that it needs Ray's uid
and gid, all of Ray's capabilities, and Ray's AppArmor and SELinux labels.
"""

import copy
import re
from typing import NamedTuple

from lease_reaper.inject import fields
from lease_reaper.inject.fields import ManifestError, Tree
from lease_reaper.sidecar_contract import SIDECAR_NAME

# Users set this annotation to "UID" or "UID:GID" if the pod has no `runAsUser`, and its image runs
# Ray as another user than Ray's own images do.
USER_ANNOTATION = "leasereaper.dev/ray-user"
# The user and group of Ray's own images.
RAY_UID, RAY_GID = 1000, 100
# Matches the names of Ray's own images, in any registry or mirror.
_RAY_IMAGE = re.compile(r"(.*/)?(rayproject|anyscale)/ray(-ml|-llm)?([:@][^/]*)?")
# The full annotation ends with a container's name. Kubernetes 1.29 and the CRDs of older KubeRay
# versions have no other way to name an AppArmor profile. Later API servers copy the annotation into
# the field `appArmorProfile`.
_APPARMOR_ANNOTATION_PREFIX = "container.apparmor.security.beta.kubernetes.io/"
SIDECAR_APPARMOR_ANNOTATION = _APPARMOR_ANNOTATION_PREFIX + SIDECAR_NAME


class DefaultUser(NamedTuple):
    """The user that runs Ray in a pod that names no user, as given by flags or settings."""

    uid: int | None = None
    gid: int | None = None
    # True if the platform assigns one uid to all the containers of a pod, as OpenShift does.
    is_assigned: bool = False


def match_ray(pod: Tree, ray: Tree, sidecar: Tree, default: DefaultUser) -> None:
    """Write Ray's identity into the sidecar's securityContext, and keep its other fields.

    This may also add or remove the sidecar's AppArmor annotation on the pod.
    """
    own, given = fields.optional(ray, "securityContext"), _effective_context(pod, ray)
    context = fields.ensured(sidecar, "securityContext")
    context |= _user_and_group(_annotations(pod), given, default)
    is_root = context.get("runAsUser") == 0
    context["runAsNonRoot"] = not is_root
    context["capabilities"] = _capabilities_for_root(own) if is_root else {"drop": ["ALL"]}
    if not context["capabilities"]:
        del context["capabilities"]
    if "seLinuxOptions" in own:
        context["seLinuxOptions"] = copy.deepcopy(own["seLinuxOptions"])
    _match_apparmor(pod, ray, context)


def hardened_context(pod: Tree, ray: Tree) -> Tree:
    """Return the fields of the sidecar's securityContext that do not depend on Ray's user."""
    # OpenShift gives a pod a seccomp profile whenever its SecurityContextConstraints allow a
    # profile. So if an OpenShift pod has no profile, the sidecar may not have one either.
    has_profile = "seccompProfile" in _effective_context(pod, ray)
    forbids_seccomp = "openshift.io/scc" in _annotations(pod) and not has_profile
    return {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        **({} if forbids_seccomp else {"seccompProfile": {"type": "RuntimeDefault"}}),
    }


def is_user_guessed(pod: Tree, ray: Tree, default: DefaultUser) -> bool:
    """Return True if neither the pod, a flag nor the image's name says which user runs Ray."""
    uid, _ = _named_user(_annotations(pod), _effective_context(pod, ray), default)
    return (
        uid is None and not default.is_assigned and not _RAY_IMAGE.fullmatch(str(ray.get("image")))
    )


def _annotations(pod: Tree) -> Tree:
    return fields.optional(fields.optional(pod, "metadata"), "annotations")


def _effective_context(pod: Tree, container: Tree) -> Tree:
    """Return a container's securityContext, with the fields that it inherits from the pod."""
    inherited = fields.optional(pod["spec"], "securityContext")
    return {**inherited, **fields.optional(container, "securityContext")}


def _user_and_group(annotations: Tree, given: Tree, default: DefaultUser) -> Tree:
    """Return the sidecar's `runAsUser` and `runAsGroup`, without any that the platform assigns."""
    uid, gid = _named_user(annotations, given, default)
    if uid is None and default.is_assigned:
        return {} if gid is None else {"runAsGroup": gid}
    uid = RAY_UID if uid is None else uid
    # A container runtime uses group 0 for a uid that the image does not know.
    usual_gid = RAY_GID if uid == RAY_UID else 0
    return {"runAsUser": uid, "runAsGroup": usual_gid if gid is None else gid}


def _named_user(
    annotations: Tree, given: Tree, default: DefaultUser
) -> tuple[int | None, int | None]:
    """Return Ray's uid and gid, each None if nothing names it.

    The securityContext (`given`) comes first, then the pod's annotation, and then the default.
    """
    uid, gid = default.uid, default.gid
    if USER_ANNOTATION in annotations:
        ids = re.fullmatch(r"\s*(\d{1,9})(?::(\d{1,9}))?\s*", str(annotations[USER_ANNOTATION]))
        if not ids:
            message = f'{USER_ANNOTATION} must be "UID" or "UID:GID", in numbers'
            raise ManifestError(message, annotations, USER_ANNOTATION)
        uid, gid = int(ids[1]), int(ids[2]) if ids[2] else None
    if uid == 0 and given.get("runAsNonRoot"):
        uid = gid = None
    return given.get("runAsUser", uid), given.get("runAsGroup", gid)


def _capabilities_for_root(context: Tree) -> Tree:
    """Return the sidecar's capabilities for a Ray that runs as root. Other users have none.

    They are normally a copy of Ray's, so that any admission policy that admits Ray admits the
    sidecar too.
    """
    capabilities = fields.optional(context, "capabilities")
    if context.get("privileged") or "SYS_ADMIN" in str(capabilities.get("add")):
        # SYS_PTRACE alone lets the sidecar read a process that has more capabilities.
        return {"drop": ["ALL"], "add": ["SYS_PTRACE"]}
    return copy.deepcopy(capabilities)


def _match_apparmor(pod: Tree, ray: Tree, sidecar_context: Tree) -> None:
    """Give the sidecar the same AppArmor profile as Ray's container.

    Under a container runtime's default profile, a process may read only the processes that have the
    same profile.
    """
    own = fields.optional(ray, "securityContext")
    annotated = _annotations(pod).get(f"{_APPARMOR_ANNOTATION_PREFIX}{ray.get('name')}")
    profile = fields.optional(_effective_context(pod, ray), "appArmorProfile")
    # A container runtime applies no profile to a privileged container, unless the container names a
    # `Localhost` profile, which is installed on the node.
    is_local = profile.get("type") == "Localhost" or str(annotated).startswith("localhost/")
    is_unconfined = own.get("privileged") and not is_local
    # An earlier injection may have left an annotation that no longer matches Ray's profile.
    if _annotations(pod).pop(SIDECAR_APPARMOR_ANNOTATION, None) and not _annotations(pod):
        del pod["metadata"]["annotations"]
    if profile and is_unconfined:
        sidecar_context["appArmorProfile"] = {"type": "Unconfined"}
    elif "appArmorProfile" in own:
        sidecar_context["appArmorProfile"] = dict(profile)
    elif annotated or is_unconfined:
        annotations = fields.ensured(fields.ensured(pod, "metadata"), "annotations")
        annotations[SIDECAR_APPARMOR_ANNOTATION] = "unconfined" if is_unconfined else annotated
