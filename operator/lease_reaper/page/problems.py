"""Says what is wrong when the page has nothing to show, and what the reader can do about it."""

from lease_reaper.kube.api import ApiError
from lease_reaper.model.errors import ReaperError
from lease_reaper.page.commands import command_line
from lease_reaper.page.snapshot import Problem, Scope, Step

_RETRIES = Step("This page tries again by itself.")
_INSTALL = Step("If it is not installed, ask an administrator to follow docs/install.md.")
_WITHOUT_AN_OPERATOR = "One cluster can be shown with nothing installed:"

NO_HISTORY_WITHOUT_AN_OPERATOR = Problem(
    "Usage comes from the operator",
    "This cluster was read directly from Ray, which keeps no history.",
    [Step("With the operator installed (docs/install.md), `lease-reaper usage` has GPU-hours.")],
)
NO_HISTORY_BY_LABEL = Problem(
    "Usage cannot be chosen by label",
    "This file was written with -l, and the usage records do not have the clusters' labels.",
    [Step("For the usage, write the file again without `-l`.")],
)


def of_error(error: ReaperError, scope: Scope, plural: str) -> Problem:
    """The problem of a failed attempt to list the resource with this plural name."""
    status = error.status if isinstance(error, ApiError) else 401
    if status == 401:
        whoami = command_line(scope, "kubectl", "auth", "whoami")
        steps = [Step("Log in again as you usually do, and check it:", whoami), _RETRIES]
        return Problem("Your Kubernetes login has expired, or is not valid", str(error), steps)
    if status == 403:
        can_i = _kubectl(scope, "auth", "can-i", "list", f"{plural}.leasereaper.dev")
        steps = [Step("The role `view` is enough. Ask an administrator for it. To check:", can_i)]
        if not scope.namespace:
            own = command_line(scope, "lease-reaper", "ui", "-n", "NAMESPACE")
            steps.append(Step("Or show only a namespace in which you have that role:", own))
        return Problem("You do not have the right to see this", str(error), steps)
    if status == 404:
        crds = ("apply", "--server-side", "-f", "charts/ray-lease-reaper/crds")
        upgrade = Step(
            "Helm adds no CRDs in an upgrade. An administrator applies them, in a clone:",
            command_line(scope, "kubectl", *crds),
        )
        steps = [upgrade, Step("For a first install, follow docs/install.md."), _one_cluster(scope)]
        return Problem("The operator's CRDs are not installed", str(error), steps)
    ready = command_line(scope, "kubectl", "get", "--raw=/readyz")
    steps = [Step("Check your network or VPN, and the API server:", ready), _RETRIES]
    return Problem("The Kubernetes API server does not answer", str(error), steps, is_passing=True)


def no_operator(scope: Scope) -> Problem:
    return Problem(
        "No operator is reporting",
        f"No Ray cluster in {_where(scope)} has a current GpuReport, so their GPUs are unknown.",
        [_find_operator(scope), _INSTALL, _one_cluster(scope)],
    )


def no_clusters(scope: Scope, *, is_certain: bool) -> Problem:
    """`is_certain` says that the RayClusters could be listed too, and that there are none."""
    steps = [Step("List the Ray clusters that exist:", _kubectl(scope, "get", "rayclusters"))]
    if scope.namespace:
        everywhere = command_line(scope, "lease-reaper", "ui", "-A")
        steps.append(Step("Or look in every namespace:", everywhere))
    which = f" that matches {scope.name or scope.selector}" if scope.name or scope.selector else ""
    if is_certain:
        detail = f"There is no RayCluster{which} in {_where(scope)}. A new one appears by itself."
        return Problem("No Ray clusters", detail, steps)
    detail = (
        f"There is no GpuReport{which} in {_where(scope)}, and the RayClusters cannot be listed. "
        "Either there is no cluster, or no operator is reporting."
    )
    return Problem("No reports", detail, [*steps, _find_operator(scope)])


def no_history(scope: Scope) -> Problem:
    return Problem(
        "No history yet",
        f"No GPU-hours are recorded for this period in {_where(scope)}. The operator writes them "
        "every five minutes, from the time that it first sees a GPU pod.",
        [_find_operator(scope), _INSTALL],
    )


def _find_operator(scope: Scope) -> Step:
    label = "--selector=app.kubernetes.io/name=ray-lease-reaper"
    command = command_line(scope, "kubectl", "get", "pods", "--all-namespaces", label)
    return Step("Check that the operator is running:", command)


def _one_cluster(scope: Scope) -> Step:
    where = ("raycluster/NAME", "-n", scope.namespace or "NAMESPACE")
    return Step(_WITHOUT_AN_OPERATOR, command_line(scope, "lease-reaper", "ui", *where))


def _kubectl(scope: Scope, *words: str) -> str:
    where = f"--namespace={scope.namespace}" if scope.namespace else "--all-namespaces"
    return command_line(scope, "kubectl", *words, where)


def _where(scope: Scope) -> str:
    return f"the namespace {scope.namespace}" if scope.namespace else "any namespace"
