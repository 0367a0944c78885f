"""The flag `--sample`, with which a command measures the real use of the GPUs."""

from typing import Annotated

import typer

from lease_reaper.model.errors import UsageError

_MOST_SECONDS = 3600

Sample = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="Measure for this long which GPUs are working."),
]


def check_sample(seconds: float | None, resource: str) -> None:
    if seconds is None:
        return
    if not 1 <= seconds <= _MOST_SECONDS:
        raise UsageError(f"--sample {seconds:g} is not from 1 to {_MOST_SECONDS} seconds. Try 30.")
    if resource.strip().upper() != "GPU":
        raise UsageError("--sample measures only GPUs. Leave out --sample or --resource.")
