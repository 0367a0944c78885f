"""The flags of `lease-reaper inject`."""

import re
from typing import Annotated

import typer

from lease_reaper.cli.flags import (
    settings_from,
)
from lease_reaper.model.errors import UsageError

# The operator's URL after `helm install ray-lease-reaper -n ray-system`.
_DEFAULT_OPERATOR_URL = "http://ray-lease-reaper.ray-system.svc:8080"


def inject(
    file: Annotated[str, typer.Argument(metavar="[FILE]", help="Default: stdin.")] = "-",
    image: Annotated[str | None, typer.Option(help="The reaper's image. Required.")] = None,
    operator_url: Annotated[
        str | None, typer.Option(metavar="URL", help=f"Default: {_DEFAULT_OPERATOR_URL}")
    ] = None,
    standalone: Annotated[
        bool, typer.Option("--standalone", help="Run without an operator.")
    ] = False,
    enforce: Annotated[
        bool, typer.Option("--enforce", help="With --standalone: kill proven leaks.")
    ] = False,
    uid: Annotated[
        int | None, typer.Option(min=0, help="Ray's uid, if the pod does not say.")
    ] = None,
    gid: Annotated[
        int | None, typer.Option(min=0, help="Ray's gid, if the pod does not say.")
    ] = None,
    assigned_uid: Annotated[
        bool, typer.Option("--assigned-uid", help="Let the platform assign the uid.")
    ] = False,
    sidecar_cpu: Annotated[
        str | None,
        typer.Option(
            metavar="QUANTITY", help="The sidecar's CPU request and limit. Default: 200m."
        ),
    ] = None,
    sidecar_memory: Annotated[
        str | None,
        typer.Option(
            metavar="QUANTITY", help="The sidecar's memory request and limit. Default: 192Mi."
        ),
    ] = None,
    allow_recreate: Annotated[
        bool,
        typer.Option(
            "--allow-recreate", help="Inject even if KubeRay will then recreate every pod."
        ),
    ] = False,
) -> None:
    """Print a RayCluster, RayService, RayJob or RayCronJob manifest with the sidecar added."""
    from lease_reaper.cli.inject import run
    from lease_reaper.inject.pod import Options

    if standalone and operator_url:
        raise UsageError("--standalone and --operator-url contradict each other. Give one of them.")
    if enforce and not standalone:
        raise UsageError("The operator sets the mode. Give --enforce only with --standalone.")
    if assigned_uid and uid is not None:
        raise UsageError("--assigned-uid and --uid contradict each other. Give one of them.")
    settings = settings_from(
        image=image,
        operator_url=operator_url,
        sidecar_cpu=sidecar_cpu,
        sidecar_memory=sidecar_memory,
    )
    url = None if standalone else settings.operator_url or _DEFAULT_OPERATOR_URL
    # The image has no default, because one that cannot be pulled keeps every Ray pod from starting.
    if not re.fullmatch(r"\w\S*", settings.image or ""):
        raise UsageError("Give --image the reaper's image, as REGISTRY/ray-lease-reaper:TAG.")
    cpu, memory = settings.sidecar_cpu, settings.sidecar_memory
    options = Options(str(settings.image), url, cpu, memory, enforce, uid, gid, assigned_uid)
    run(file, options, allow_recreate=allow_recreate)
