"""Splits the seeds of a random test between `make test` and the long tests."""

import pytest


def seeds(always, in_all):
    """The first `always` seeds run in `make test`, and all of them in `make test-all`."""
    long = (pytest.param(seed, marks=pytest.mark.long) for seed in range(always, in_all))
    return [*range(always), *long]
