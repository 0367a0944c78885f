"""`lease-reaper inject` reads manifests, and prints them with the sidecar added."""

import sys
from functools import partial
from pathlib import Path

from lease_reaper.inject.manifests import rewrite
from lease_reaper.inject.pod import Options
from lease_reaper.inject.resources import inject
from lease_reaper.model.errors import UsageError


def run(file: str, options: Options, *, allow_recreate: bool) -> None:
    source = "stdin" if file == "-" else file
    try:
        content = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise UsageError(f"{source} cannot be read: {error.strerror}.") from None
    notices: list[str] = []
    change = partial(inject, options=options, allow_recreate=allow_recreate, notify=notices.append)
    text, templates = rewrite(content, source, change)
    sys.stdout.buffer.write(text.encode())
    if not templates:
        notices.append(f"{source} defines no Ray cluster at its top level, so nothing was added.")
    for notice in dict.fromkeys(notices):
        print(f"lease-reaper: {notice}", file=sys.stderr)
