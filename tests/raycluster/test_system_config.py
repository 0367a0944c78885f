"""What the GCS's system config says about the waits that a kill depends on."""

import json

import pytest

from lease_reaper.model.facts import Gcs
from lease_reaper.raycluster.gcs import configured

GCS = Gcs("cluster", "1")


def test_an_empty_one_leaves_rays_defaults():
    assert configured(GCS, "") == configured(GCS, "{}") == GCS


@pytest.mark.parametrize(
    ("config", "seconds"),
    [
        ({"health_check_failure_threshold": 100}, 101 * 13),
        ({"health_check_period_ms": 60_000}, 6 * 70),
        ({"health_check_timeout_ms": "30000"}, 6 * 33),
    ],
)
def test_patient_health_checks_are_added_up_with_the_defaults_of_the_rest(config, seconds):
    assert configured(GCS, json.dumps(config)).health_check_patience == seconds
