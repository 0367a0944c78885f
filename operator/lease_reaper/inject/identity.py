"""Gives the sidecar the identity that it needs to look into Ray's processes and to signal them.

That takes Ray's uid, its gid, all of its capabilities, and its AppArmor and SELinux labels.
"""

import copy
import re
from typing import NamedTuple

from lease_reaper.inject import fields
from lease_reaper.inject.fields import ManifestError, Tree
from lease_reaper.sidecar_contract import SIDECAR_NAME

# On a pod that names no user, and whose image does not run Ray as Ray's own images do.
USER_ANNOTATION = "leasereaper.dev/ray-user"
RAY_UID, RAY_GID = 1000, 100
# Ray's own images, from any registry or mirror.
_RAY_IMAGE = re.compile(r"(.*/)?(rayproject|anyscale)/ray(-ml|-llm)?([:@][^/]*)?")
# A container's name follows. Kubernetes 1.29 and the CRDs of older KubeRays know no other way to
# name a profile, and later API servers copy the annotation into the field `appArmorProfile`.
_APPARMOR_ANNOTATION_PREFIX = "container.apparmor.security.beta.kubernetes.io/"
SIDECAR_APPARMOR_ANNOTATION = _APPARMOR_ANNOTATION_PREFIX + SIDECAR_NAME


class DefaultUser(NamedTuple):
    """Ray's user in a pod that does not name one."""

    uid: int | None = None
    gid: int | None = None
    # The platform gives every container of a pod one uid, as OpenShift does.
    is_assigned: bool = False


def match_ray(pod: Tree, ray: Tree, sidecar: Tree, default: DefaultUser) -> None:
    """Write Ray's identity into the sidecar's securityContext, and keep the rest of that."""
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
    """The part of the sidecar's securityContext that does not depend on who Ray is."""
    # OpenShift gives a pod a profile wherever its SecurityContextConstraints allow one.
    has_profile = "seccompProfile" in _effective_context(pod, ray)
    forbids_seccomp = "openshift.io/scc" in _annotations(pod) and not has_profile
    return {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        **({} if forbids_seccomp else {"seccompProfile": {"type": "RuntimeDefault"}}),
    }


def is_user_guessed(pod: Tree, ray: Tree, default: DefaultUser) -> bool:
    """Whether nothing says who runs Ray: not the pod, not a flag, and not the image's name."""
    uid, _ = _named_user(_annotations(pod), _effective_context(pod, ray), default)
    return (
        uid is None and not default.is_assigned and not _RAY_IMAGE.fullmatch(str(ray.get("image")))
    )


def _annotations(pod: Tree) -> Tree:
    return fields.optional(fields.optional(pod, "metadata"), "annotations")


def _effective_context(pod: Tree, container: Tree) -> Tree:
    inherited = fields.optional(pod["spec"], "securityContext")
    return {**inherited, **fields.optional(container, "securityContext")}


def _user_and_group(annotations: Tree, given: Tree, default: DefaultUser) -> Tree:
    uid, gid = _named_user(annotations, given, default)
    if uid is None and default.is_assigned:
        return {} if gid is None else {"runAsGroup": gid}
    uid = RAY_UID if uid is None else uid
    # A runtime gives a uid that the image does not know the group 0.
    usual_gid = RAY_GID if uid == RAY_UID else 0
    return {"runAsUser": uid, "runAsGroup": usual_gid if gid is None else gid}


def _named_user(
    annotations: Tree, given: Tree, default: DefaultUser
) -> tuple[int | None, int | None]:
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
    """Ray's own, so that any policy that admits Ray admits the sidecar. No other uid has any."""
    capabilities = fields.optional(context, "capabilities")
    if context.get("privileged") or "SYS_ADMIN" in str(capabilities.get("add")):
        # This one stands in for all that Ray has.
        return {"drop": ["ALL"], "add": ["SYS_PTRACE"]}
    return copy.deepcopy(capabilities)


def _match_apparmor(pod: Tree, ray: Tree, sidecar_context: Tree) -> None:
    """A runtime's default profile lets a process look only into processes of the same profile."""
    own = fields.optional(ray, "securityContext")
    annotated = _annotations(pod).get(f"{_APPARMOR_ANNOTATION_PREFIX}{ray.get('name')}")
    profile = fields.optional(_effective_context(pod, ray), "appArmorProfile")
    # A runtime applies no profile to a privileged container, unless it names one on the node.
    is_local = profile.get("type") == "Localhost" or str(annotated).startswith("localhost/")
    is_unconfined = own.get("privileged") and not is_local
    # An earlier sidecar may have left its annotation.
    if _annotations(pod).pop(SIDECAR_APPARMOR_ANNOTATION, None) and not _annotations(pod):
        del pod["metadata"]["annotations"]
    if profile and is_unconfined:
        sidecar_context["appArmorProfile"] = {"type": "Unconfined"}
    elif "appArmorProfile" in own:
        sidecar_context["appArmorProfile"] = dict(profile)
    elif annotated or is_unconfined:
        annotations = fields.ensured(fields.ensured(pod, "metadata"), "annotations")
        annotations[SIDECAR_APPARMOR_ANNOTATION] = "unconfined" if is_unconfined else annotated
