"""The flags of `lease-reaper why`."""

from typing import Annotated

import typer

from lease_reaper.cli.flags import (
    AddressFlag,
    Context,
    Kubeconfig,
    Name,
    Namespace,
    Output,
    settings_from,
    skip_loading_ca_bundle,
    where_from,
)
from lease_reaper.model.errors import UsageError

Subject = Annotated[
    str | None,
    typer.Argument(
        metavar="[NAME]",
        help="An actor, task, placement group, Serve deployment, job or pod, by name or id. "
        "Default: all that waits.",
    ),
]


def why(
    cluster: Name = None,
    name: Subject = None,
    address: AddressFlag = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    resource: Annotated[
        str, typer.Option(metavar="NAME", help="The resource whose holders and pods NAME may name.")
    ] = "GPU",
    output: Output = None,
) -> None:
    """Say why work waits, node by node, or why a pod stays. This changes nothing.

    With --address, the only argument is NAME. Exits 0, or 1 if nothing has that name, or 2 if part
    of the cluster could not be read.
    """
    if address and name is None:
        cluster, name = None, cluster
    if name is not None and not name.strip():
        raise UsageError("NAME is empty. Leave it out to see all that waits.")
    if cluster is None:
        skip_loading_ca_bundle()
    from lease_reaper.cli.why import run

    settings = settings_from(address=address, namespace=namespace, output=output)
    where = where_from(cluster, address, context, kubeconfig)
    raise typer.Exit(run(settings, where, resource.strip(), name))
