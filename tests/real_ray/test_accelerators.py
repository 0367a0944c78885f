"""Tests that `gpus` names the devices of each accelerator that Ray assigns device by device."""

import json

import pytest

from tests.support import product
from tests.support.local_ray import ray_cluster
from tests.support.recipes import until_dump

NAMES = ("TPU", "FURIOSA", "TTNPU", "MBLT", "MLU")


@pytest.mark.long
def test_the_holders_of_each_accelerator_have_their_devices():
    with ray_cluster(dict.fromkeys(NAMES, 3)) as ray:
        for name, count in (("first", 1), ("second", 2)):
            ray.driver.run(f"start({name!r}, num_gpus=0, resources={dict.fromkeys(NAMES, count)})")
            ray.driver.until(f"pid_of({name!r})", "the actor")
        until_dump(ray, lambda dump: len(dump.leases) == 2, "both leases")
        for resource in NAMES:
            flags = ("--address", ray.cluster.address, "--output", "json", "--resource", resource)
            [node] = json.loads(product.run("gpus", *flags, env=ray.cluster.env).stdout)["nodes"]
            devices = {each["name"]: each["devices"] for each in node["holders"]}
            assert devices == {"first": [0], "second": [1, 2]}, resource
