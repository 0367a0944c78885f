"""The flags that several commands share, and the checks of their values."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from lease_reaper.model.errors import UsageError
from lease_reaper.model.names import RayName
from lease_reaper.model.policy import Mode
from lease_reaper.settings import Settings

if TYPE_CHECKING:
    from lease_reaper.cli.wiring import Where

AddressFlag = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The GCS's address. Default: RAY_ADDRESS.")
]
Enforce = Annotated[bool, typer.Option("--enforce", help="Free proven leaks, by killing them.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Never kill, whatever variables or annotations say.")
]
Listen = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Where to serve /metrics and /findings.")
]
Name = Annotated[
    str | None,
    typer.Argument(
        metavar="[NAME]",
        help="A RayCluster, rayservice/NAME or rayjob/NAME, reached by port forwarding.",
    ),
]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="Default: the context's namespace.")
]
Context = Annotated[str | None, typer.Option(help="The kubeconfig context to use.")]
Kubeconfig = Annotated[str | None, typer.Option(metavar="FILE", help="Default: KUBECONFIG.")]
Everywhere = Annotated[bool, typer.Option("--all-namespaces", "-A")]
Output = Annotated[str | None, typer.Option("--output", "-o", metavar="table|json")]


def where_from(
    name: str | None, address: str | None, context: str | None, kubeconfig: str | None
) -> "Where":
    from lease_reaper.cli.wiring import Where

    if name is not None and address:
        raise UsageError(f"{name} and --address each name a cluster. Give one of them.")
    if name is None and (context or kubeconfig):
        raise UsageError("--context and --kubeconfig go with a name, such as raycluster/NAME.")
    try:
        return Where(None if name is None else RayName.parse(name), context, kubeconfig)
    except UsageError as error:
        raise UsageError(f"{error} Or else give --address HOST:PORT.") from None


def uses_an_address(
    settings: Settings, address: str | None, kubernetes_flags: Iterable[object]
) -> bool:
    """An address in the environment counts only if no flag chooses something in Kubernetes."""
    is_in_the_environment = bool(settings.address or os.environ.get("RAY_ADDRESS"))
    return address is not None or (is_in_the_environment and not any(kubernetes_flags))


def skip_loading_ca_bundle() -> None:
    """Keep aiohttp from parsing the system's CA bundle on import, which costs 70 ms and 2 MiB.

    OpenSSL still finds each CA certificate in the system's folder, if it ever needs one.
    """
    os.environ.setdefault("SSL_CERT_FILE", os.devnull)


def settings_from(enforce: bool = False, dry_run: bool = False, **flags: object) -> Settings:
    if enforce and dry_run:
        raise UsageError("--enforce and --dry-run contradict each other. Give one of them.")
    return Settings.load(mode=Mode.ENFORCE if enforce else None, dry_run=dry_run or None, **flags)
