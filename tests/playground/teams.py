"""The playground's two teams, each with a real local Ray cluster and the work on it."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from lease_reaper.demo.driver import Driver
from lease_reaper.demo.scenario import Scenario
from tests.support.stand_in_cards import card

# Ray's job supervisor gives a submitted job's driver its metadata in this variable.
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_FINE_TUNING = """
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Inside
group = ray.util.placement_group([{'GPU': 2, 'CPU': 1}] * 2, name='fine-tuning')
assert group.wait(120)
for name in ('trainer-0', 'trainer-1'):
    start(name, num_gpus=2, scheduling_strategy=Inside(group))
"""


@dataclass(frozen=True)
class Team:
    """A team with a namespace of the same name, and one cluster with one GPU node."""

    name: str
    cluster: str
    model: str
    gpus: int
    # The user and the submission id of the first job on the cluster.
    user: str
    job: str
    # Starts the work, and returns the reading of each card that is not empty, by its holder's name.
    start_work: Callable[[Scenario], dict[str, str]]
    # The GPUs in each state once all has started, and the number of requests that wait.
    states: dict[str, int]
    waiting: int


def job_environment(user, submission_id):
    metadata = {"user": user, "job_submission_id": submission_id}
    return {_JOB_CONFIG: json.dumps({"runtime_env": {}, "metadata": metadata})}


def _train_beside_an_idle_notebook(ray):
    cluster, node = ray.cluster, ray.node
    notebook = Driver.on(cluster, node, job_environment("bob", "notebook-17"))
    ray.driver.run(_FINE_TUNING)
    notebook.run("start('scratch-model', num_gpus=2)")
    for name in ("trainer-0", "trainer-1"):
        ray.until_started(name)
    notebook.until("pid_of('scratch-model')", "the notebook's actor to start")
    ray.queue("evaluation", options="num_gpus=4")
    return {"fine-tuning": card(93, 71_000), "scratch-model": card(0, 30_000)}


def _serve_and_leak(ray):
    """Leak as the demo does: a request waits through a failover, and is then granted twice."""
    ray.driver.run("start('embedder', num_gpus=2)\nstart('indexer', num_gpus=2)")
    for name in ("embedder", "indexer"):
        ray.until_started(name)
    ray.queue("reranker", options="num_gpus=2")
    ray.fail_over()
    ray.release("indexer")
    return {"embedder": card(41, 12_000)}


TEAMS = (
    Team(
        *("research", "training", "H100", 8, "alice", "fine-tune-42"),
        _train_beside_an_idle_notebook,
        states={"busy": 4, "idle": 2, "free": 2},
        waiting=1,
    ),
    Team(
        *("search", "embeddings", "A100", 4, "carol", "index-nightly"),
        _serve_and_leak,
        states={"busy": 2, "leaked": 2},
        waiting=1,
    ),
)
