"""Lets `python -m lease_reaper` run the command."""

from lease_reaper.cli.app import main

main()
