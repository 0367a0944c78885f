"""Declares each command's flags and help. `app.py` lists the commands.

A command imports the code that runs it only when it is called. So every command starts quickly, and
the sidecar, whose memory counts in every pod, loads nothing that it does not use.
"""
