"""Runs a real Ray cluster on the local machine, for `lease-reaper demo` and for the tests.

This package needs Ray and psutil, which are in the extra `demo`.
"""
