"""Tests the reading of the timeouts that a kill depends on from the GCS's system config."""

import json

import pytest

from lease_reaper.model.facts import Gcs
from lease_reaper.raycluster.gcs import configured

GCS = Gcs("cluster", "1")


def test_an_empty_system_config_leaves_rays_defaults():
    assert configured(GCS, "") == configured(GCS, "{}") == GCS


@pytest.mark.parametrize("milliseconds", [45_000, "45000"])
def test_the_keepalive_timeout_is_read(milliseconds):
    config = json.dumps({"grpc_keepalive_timeout_ms": milliseconds})
    assert configured(GCS, config).keepalive_timeout == 45
