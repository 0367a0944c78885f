"""The names by which people and commands know a Ray cluster, such as `rayservice/chat`."""

import re
import shlex
from typing import NamedTuple

from lease_reaper.model.errors import UsageError

_KINDS = {kind.lower(): kind for kind in ("RayCluster", "RayService", "RayJob")}
_FORM = re.compile(
    r"(?:(?P<kind>ray[a-z]+?)s?(?:(?:\.v1)?\.ray\.io)?/)?(?P<name>[a-z0-9][a-z0-9.-]*)"
)


class RayName(NamedTuple):
    """A RayCluster, or the RayService or RayJob that has one."""

    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind.lower()}/{self.name}"

    @classmethod
    def parse(cls, text: str) -> "RayName":
        """Parse a name as kubectl takes it. A name with no type is a RayCluster's."""
        parts = _FORM.fullmatch(text.strip().lower())
        if parts and (kind := _KINDS.get(parts["kind"] or "raycluster")):
            return cls(kind, parts["name"])
        cure = "Give a RayCluster's name, rayservice/NAME or rayjob/NAME."
        raise UsageError(f"{text!r} names no Ray cluster. {cure}")


class ClusterNames(NamedTuple):
    """What a finding says about its cluster. Ray itself knows none of these."""

    team: str | None = None
    # The arguments that choose this cluster on a command line, quoted for a shell.
    arguments: str | None = None
    # Whether a would-be reap here has turned out to be healthy. Nobody is then told to reap.
    a_proof_was_wrong: bool = False


def arguments_for(
    namespace: str, name: RayName, context: str | None = None, kubeconfig: str | None = None
) -> str:
    """The arguments that choose a cluster by its name, quoted for a shell."""
    flags = {"-n": namespace, "--context": context, "--kubeconfig": kubeconfig}
    return shlex.join([str(name), *(x for flag in flags.items() if flag[1] for x in flag if x)])
