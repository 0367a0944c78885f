"""Runs Ray Data, Tune and Serve across a failover, beside a reaper with short grace periods."""

from benchmarks.measures import quietly, scratch, show
from tests.support.local_ray import ray_cluster
from tests.support.product import Service
from tests.support.recipes import SHORT, Tasks, add_capped_node
from tests.support.tiers import TOOLS
from tests.support.waiting import until

GRACES = {f"{kind}_grace_seconds": 20 for kind in ("orphaned_task", "leaked_bundle", "unaccounted")}
GRACES |= {"zombie_actor_grace_seconds": 60, "graceful_shutdown_seconds": 30}
ROUNDS = 2
JOBS = """
import contextlib, threading, time
from concurrent.futures import ThreadPoolExecutor
from ray import data, serve, tune

def double(batch):
    time.sleep(1)
    return {"id": batch["id"] * 2}

def data_job():
    rows = data.range(40, override_num_blocks=20)
    rows = rows.map_batches(double, batch_size=2, num_gpus=0.1, num_cpus=0.5)
    return sum(row["id"] for row in rows.iter_rows()) == 1560

def trial(config):
    time.sleep(3)
    return {"score": config["x"] ** 2}

def tune_job():
    trainable = tune.with_resources(trial, {"cpu": 0.5, "gpu": 0.1})
    results = tune.Tuner(trainable, param_space={"x": tune.grid_search([1, 2, 3])}).fit()
    return sorted(each.metrics["score"] for each in results) == [1, 4, 9]

@serve.deployment(num_replicas=2, ray_actor_options={"num_gpus": 0.1, "num_cpus": 0.1})
def doubler(number):
    return 2 * number

def serve_job():
    return all(handle.remote(n).result() == 2 * n and not time.sleep(0.2) for n in range(50))

def repeat(job):
    while not stopping.is_set():
        with placing if job is tune_job else contextlib.nullcontext():
            results[job.__name__].append(job())
        time.sleep(0.1)

serve.start(proxy_location="Disabled")
handle = serve.run(doubler.bind(), route_prefix=None)
jobs, stopping = (data_job, tune_job, serve_job), threading.Event()
placing = threading.Lock()
results = {job.__name__: [] for job in jobs}
running = [ThreadPoolExecutor().submit(repeat, job) for job in jobs]
"""


def until_rounds(driver, more):
    before = driver.run("[len(each) for each in results.values()]")

    def reached():
        assert driver.run("[each.result() for each in running if each.done()]") == []
        now = driver.run("[len(each) for each in results.values()]")
        return all(count >= earlier + more for count, earlier in zip(now, before, strict=True))

    until(reached, "the jobs", timeout=900, interval=2)


def main():
    python = str(TOOLS / "ray-libraries/bin/python")
    with scratch() as folder, ray_cluster({"cpus": 3, "gpus": 2, "plain": 1}, python=python) as ray:
        cluster = ray.cluster
        home = add_capped_node(cluster, cpus=2, gpus=1, home=4)
        tasks = Tasks(ray, home, "resources={'plain': 0.01}")
        arguments = ("watch", "--address", cluster.address, "--enforce")
        with quietly(Service(folder, *arguments, env=cluster.env, **SHORT | GRACES)) as watch:
            owner = tasks.submit("doomed", "endless")
            orphan = tasks.until_running("endless")
            ray.driver.run(JOBS)
            until_rounds(ray.driver, 1)
            # An actor that is being placed as the GCS dies can leak, so Tune pauses for the
            # failover.
            ray.driver.run("placing.acquire()")
            tasks.kill_in_a_failover(owner)
            ray.driver.run("placing.release()")
            watch.finding(outcome="reaped", pid=orphan)
            until_rounds(ray.driver, ROUNDS)
            results = ray.driver.run("stopping.set()\nresults")
            findings = (line["finding"] for line in watch.logged("finding"))
            proven = [each for each in findings if each["outcome"] not in ("suspect", "advice")]
            others = [each["reason"] for each in proven if each["pid"] != orphan]
            assert (others, watch.killed_pids()) == ([], [orphan]), others
    assert all(map(all, results.values())), results
    show("Right results, with no finding and no kill", {k: len(v) for k, v in results.items()})


if __name__ == "__main__":
    main()
