"""Tests of bad input to `gpus --sample`."""

import pytest

from lease_reaper.cli.commands.sample import check_sample
from lease_reaper.model.errors import UsageError
from tests.cli.test_bad_input import refusal


@pytest.mark.parametrize("seconds", ["0", "-5", "nan", "inf"])
def test_a_time_that_cannot_be_measured_is_refused(seconds):
    with pytest.raises(UsageError, match="is not from 1 to 3600 seconds"):
        check_sample(float(seconds), "GPU")


def test_only_gpus_can_be_measured():
    flags = "--address", "127.0.0.1:1", "--sample", "5", "--resource", "TPU"
    assert "--sample measures only GPUs" in refusal("gpus", *flags)
