"""The `lease-reaper` command.

Each subcommand imports what it needs only when it runs. The sidecar runs in every Ray pod, so it
must not pay for the memory of the other commands' libraries.
"""
