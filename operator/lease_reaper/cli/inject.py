"""`lease-reaper inject`."""

import sys
from pathlib import Path

from lease_reaper.core.errors import UsageError
from lease_reaper.sidecar.inject import Options, inject
from lease_reaper.sidecar.manifests import rewrite


def run(file: str, options: Options) -> None:
    source = "stdin" if file == "-" else file
    try:
        content = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise UsageError(f"{source} cannot be read: {error.strerror}.") from None
    text, templates = rewrite(content, source, lambda document: inject(document, options))
    sys.stdout.buffer.write(text.encode())
    if not templates:
        print(
            f"lease-reaper: {source} defines no Ray cluster, so nothing was added.", file=sys.stderr
        )
