"""The flags of `lease-reaper release`."""

import os
from typing import Annotated

import typer

from lease_reaper.cli.flags import AddressFlag, Context, Kubeconfig, Name, Namespace, where_from
from lease_reaper.model.errors import UsageError
from lease_reaper.model.policy import Mode
from lease_reaper.model.waiting import Type
from lease_reaper.settings import PREFIX, Settings


def release(
    name: Name = None,
    # These are lists only so that a repeated flag is an error, and does not replace the first.
    actor: Annotated[
        list[str] | None, typer.Option(metavar="NAME|ID", help="The actor to end.")
    ] = None,
    group: Annotated[
        list[str] | None, typer.Option(metavar="NAME|ID", help="The placement group to remove.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would be ended.")
    ] = False,
    address: AddressFlag = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """End one actor or placement group, to free its GPUs. It shows what would be lost, and asks.

    Exits 0 once the resources are back, 1 if it was stopped and ended nothing, and 2 on an error.
    """
    from lease_reaper.cli.release import run

    wanted = [(Type.ACTOR, x) for x in actor or ()] + [
        (Type.PLACEMENT_GROUP, x) for x in group or ()
    ]
    if len(wanted) != 1 or not wanted[0][1]:
        raise UsageError("Give exactly one --actor or --group, with a name or an id.")
    # Like --enforce, this command overrides the mode. But whoever has written "dry-run" means it.
    dry_run |= os.environ.get(f"{PREFIX}MODE", "").strip().lower() == "dry-run"
    settings = Settings.load(
        mode=Mode.ENFORCE, dry_run=dry_run or None, address=address, namespace=namespace
    )
    where = where_from(name, address, context, kubeconfig)
    raise typer.Exit(run(settings, where, *wanted[0], yes=yes))
