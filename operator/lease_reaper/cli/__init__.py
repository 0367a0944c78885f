"""This package is the `lease-reaper` command.

Each subcommand imports what it needs only when it runs, since a sidecar's memory is paid for in
every pod.
"""
