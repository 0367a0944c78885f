"""The page that `lease-reaper ui` serves, and that `--output html` writes as one file.

It shows the stored reports, and computes no account of its own. Jinja2 renders it, with inline SVG
for the charts. Nothing in this package can change a cluster.
"""
