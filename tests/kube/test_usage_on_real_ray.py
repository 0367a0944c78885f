"""A staged run on real Ray, with the default intervals, against the test's own stopwatch."""

import json
import time

import pytest

from tests.support import product
from tests.support.local_ray import ray_cluster
from tests.support.stand_in_cards import StandInCards, card
from tests.support.waiting import until

# Five percent of this is several times the five seconds in which the operator sees a change.
STAGE_SECONDS = 200


@pytest.mark.long
def test_the_gpu_time_of_a_staged_run_comes_out_within_five_percent(site, tmp_path):
    cards = StandInCards(tmp_path / "cards", 2, period_seconds=5)
    with ray_cluster({"cpus": 2, "gpus": 2, "env": cards.env}) as ray:
        site.stand_for(ray)
        with site.operator(sweep_interval_seconds=60) as operator:
            until(lambda: operator.metric("gpu_seconds_total", state="free"), "the first account")
            cards.show(card(90, 30_000), card(90, 30_000))
            ray.occupy("trainer", "num_gpus=2")
            began = time.time()
            time.sleep(STAGE_SECONDS)
            ray.end("trainer")
            true_seconds = 2 * (time.time() - began)
            cards.show(card(), card())
            free = operator.metric("gpu_seconds_total", state="free")
            until(lambda: operator.metric("gpu_seconds_total", state="free") > free, "free GPUs")

    where = ("--kubeconfig", site.plane.kubeconfig, "-n", site.namespace)
    usage = json.loads(product.run("usage", *where, "--by", "model", "-o", "json").stdout)
    seconds = {state: 3600 * hours for state, hours in usage["total"]["gpu_hours"].items()}
    print(f"True: {true_seconds:.0f} busy GPU-seconds. Counted: {seconds}")
    assert seconds["busy"] == pytest.approx(true_seconds, rel=0.05)
    assert seconds["idle"] == seconds["leaked"] == 0
    assert [each["name"] for each in usage["groups"]] == ["H100"]
