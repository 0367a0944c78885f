"""The flags of the commands that can reap: `scan`, `watch`, `operator` and `sidecar`."""

import gc
from typing import Annotated

import typer

from lease_reaper.cli.flags import (
    AddressFlag,
    Context,
    DryRun,
    Enforce,
    Kubeconfig,
    Listen,
    Name,
    Namespace,
    Output,
    settings_from,
    skip_loading_ca_bundle,
    where_from,
)


def scan(
    name: Name = None,
    address: AddressFlag = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    enforce: Enforce = False,
    dry_run: DryRun = False,
    output: Output = None,
) -> None:
    """Check one Ray cluster for leaks, once.

    If it finds a possible leak, it waits for the grace period to confirm or clear it.

    Exits 0 if no leak is left, 1 if one is, and 2 if part of the cluster could not be checked.
    """
    from lease_reaper.cli.scan import run

    settings = settings_from(enforce, dry_run, address=address, namespace=namespace, output=output)
    raise typer.Exit(run(settings, where_from(name, address, context, kubeconfig)))


def watch(
    name: Name = None,
    address: AddressFlag = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    enforce: Enforce = False,
    dry_run: DryRun = False,
    listen: Listen = None,
) -> None:
    """Check one Ray cluster for leaks continuously."""
    from lease_reaper.cli.watch import run

    settings = settings_from(enforce, dry_run, address=address, namespace=namespace, listen=listen)
    run(settings, where_from(name, address, context, kubeconfig))


def operator(dry_run: DryRun = False, listen: Listen = None) -> None:
    """Check every RayCluster in the watched namespaces."""
    from lease_reaper.cli.operator import run

    run(settings_from(dry_run=dry_run, listen=listen))


def sidecar(
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: the raylet's own GCS.")
    ] = None,
    enforce: Enforce = False,
    dry_run: DryRun = False,
    listen: Listen = None,
) -> None:
    """Check the raylet and the processes of this Ray pod."""
    skip_loading_ca_bundle()
    # Collect garbage often. The sidecar has few objects, and its memory counts in every pod.
    gc.set_threshold(700, 5, 5)
    from lease_reaper.cli.sidecar import run

    run(settings_from(enforce, dry_run, address=address, listen=listen))
