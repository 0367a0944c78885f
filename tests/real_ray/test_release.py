"""Tests of `release` on real Ray. Each story leaves the GPUs free, so they can share a cluster."""

import getpass
import json
import re

import pytest

from lease_reaper.demo.driver import Driver
from tests.real_ray.test_advice import AT_ONCE, ODD_NAME, advice, seen_by_the_gcs
from tests.real_ray.test_gpus import gpus
from tests.support.local_ray import alive, old_ray_cluster, ray_cluster, until_ended
from tests.support.recipes import until_dump
from tests.support.releasing import (
    PRELUDE,
    cluster_with_serve,
    job_that_finishes,
    records,
    release,
    release_at_a_terminal,
    submit,
)
from tests.support.waiting import until

NODE = {"cpus": 6, "gpus": 2}
VERSIONS = ["2.9.3", "2.61.0"]
# A job that makes an actor, and prints Ray's warnings as an ordinary driver does.
OWNER = """
import ray, time
ray.init(namespace="research")
Server = ray.remote(type("Server", (), {"ping": lambda self: None}))
server = Server.options(name="server", num_gpus=1).remote()
ray.get(server.ping.remote())
print("The server is up.", flush=True)
time.sleep(3600)
"""
DEPLOYMENT = """
from ray import serve

@serve.deployment(
    ray_actor_options={"num_cpus": 0}, placement_group_bundles=[{"CPU": 0.1}, {"GPU": 1}]
)
class Chat:
    def __init__(self):
        # Like an LLM's, the replica's worker has a class that is not Ray's.
        self.worker = ray.remote(type("Shard", (), {})).options(num_gpus=1, num_cpus=0).remote()

@serve.deployment(ray_actor_options={"num_cpus": 0, "num_gpus": 1})
class Embed:
    def __init__(self, chat):
        pass

serve.start(proxy_location="Disabled")
serve.run(Embed.bind(Chat.bind()), route_prefix=None)
None
"""


def asked(ray, *flags, answer="y\n", meanwhile=lambda: None):
    arguments = ("--address", ray.cluster.address, *flags)
    return release_at_a_terminal(arguments, ray.cluster.env, answer, meanwhile)


def holders(ray):
    return json.loads(gpus(ray, "--output", "json"))["nodes"][0]["holders"]


def until_holders(ray, condition):
    return until(lambda: condition(found := holders(ray)) and found, "the holders")


def until_all_free(ray):
    ray.driver.until("free('GPU') == 2", "both GPUs to be free")


def the_advised_command_ends_an_unnamed_restartable_actor_for_good(ray):
    with job_that_finishes(ray) as job:
        options = "num_gpus=2, lifetime='detached', max_restarts=-1"
        pid = job.run(
            f"model = RemoteModel.options({options}).remote(); ray.get(model.pid.remote())"
        )
    ray.queue("urgent")
    seen_by_the_gcs(ray, lambda load: load.queued)
    until_dump(ray, lambda dump: dump.leases, "the actor's lease")
    assert advice(ray) == [], "it was called a moment ago"
    [finding] = until(lambda: advice(ray, **AT_ONCE), "the advice")
    flag, actor_id = re.search(r"lease-reaper release.* (--\w+) (\w+)", finding["reason"]).groups()

    code, said = release(ray, flag, actor_id, "--yes")
    assert (code, "It will not restart." in said, "Taken by waiting work: 2 GPU" in said) == (
        0,
        1,
        1,
    )
    assert re.search(r"Last use +\d+[sm] ago\n", said)
    ray.until_started("urgent")
    until_ended(pid)
    assert ray.driver.run(f"ray._private.state.actors({actor_id!r})['State']") == "DEAD"
    entries = [each for each in records(ray) if each["id"] == actor_id]
    assert [each["reason"] for each in entries] == ["ReleaseRequested", "Released"]
    assert all(each["user"].startswith(f"{getpass.getuser()}@") for each in entries)
    ray.end("urgent")
    until_all_free(ray)


def nothing_ends_without_one_match_and_a_yes(ray):
    pids = [ray.occupy(ODD_NAME), ray.occupy("twin")]
    ray.driver.run("twin = RemoteModel.options(name='twin', namespace='other').remote()")
    pids.append(ray.driver.run("ray.get(twin.pid.remote())"))
    ids = ray.driver.run("[each._actor_id.hex() for each in (actors['twin'], twin)]")
    before = records(ray)

    code, said = release(ray, "--actor", "twin", "--yes")
    assert (code, "2 actors are named twin" in said, all(x in said for x in ids)) == (2, True, True)
    code, said = release(ray, "--actor", "Model", "--yes")
    assert (code, "No live actor" in said, ids[0] in said) == (2, True, True)
    assert (r"\n\x1b[31m[bold]" in said, "\x1b" in said) == (True, False)
    code, said = release(ray, "--actor", ODD_NAME)
    assert (code, "add --yes" in said, "\x1b" in said) == (2, True, False)
    code, said = release(ray, "--actor", ids[0], "--yes", dry_run="true")
    assert (code, "This is a dry run." in said, "1 GPU" in said) == (1, True, True)
    assert release(ray, "--actor", ids[0], "--yes", mode="dry-run")[0] == 1
    assert asked(ray, "--actor", ids[0], answer="\n")[0] == 1
    assert (all(map(alive, pids)), records(ray)) == (True, before)

    code, said = asked(ray, "--actor", ids[0], meanwhile=lambda: ray.until_started("twin"))
    assert (code, "has been used since it was shown" in said) == (1, True)
    assert (all(map(alive, pids)), records(ray)[-1]["reason"]) == (True, "ReleaseAbandoned")
    code, said = asked(ray, "--actor", ids[0])
    assert (code, "Free now: 1 GPU" in said, alive(pids[2])) == (0, True, True)
    ray.driver.run(f"ray.kill(twin); ray.kill(actors[{ODD_NAME!r}])")
    until_all_free(ray)


def a_group_ends_with_the_restartable_actor_and_the_task_inside(ray):
    ray.driver.run(
        "group = ray.util.placement_group([{'GPU': 2, 'CPU': 2}], name='sweep')\n"
        "task = nap.options(num_gpus=1, scheduling_strategy=Inside(group)).remote()"
    )
    pid = ray.occupy("tenant", "max_restarts=-1, scheduling_strategy=Inside(group)")
    until_holders(ray, lambda found: [x["starting"] for x in found[0]["inside"]] == [False] * 2)
    code, said = release(ray, "--group", "sweep", "--yes")
    assert (code, "Free now: 2 GPU" in said, "NOW" in said) == (0, True, True)
    assert ("actor tenant, 1 GPU" in said, "a running task, 1 GPU" in said) == (True, True)
    assert ray.driver.run("state_of(actors['tenant'])") == "DEAD"
    assert ray.driver.run("ray.util.placement_group_table(group)['state']") == "REMOVED"
    until_ended(pid)
    until_all_free(ray)


def a_name_that_has_passed_to_another_actor_ends_nothing(ray):
    def replace_it():
        ray.driver.run("ray.kill(actors.pop('reused'))")
        ray.driver.until("'reused' not in ray.util.list_named_actors()", "the name to be free")
        pids.append(ray.occupy("reused"))

    pids = [ray.occupy("reused")]
    code, said = asked(ray, "--actor", "reused", meanwhile=replace_it)
    assert (code, "no longer exists" in said, alive(pids[1])) == (1, True, True)
    ray.end("reused")
    until_all_free(ray)


def a_submitted_jobs_user_is_shown_and_its_driver_is_warned(ray):
    (script := ray.node.folder / "owner.py").write_text(OWNER)
    log = ray.node.folder / "owner.log"
    submit(ray, "serving", f"{ray.cluster.python} {script} >{log} 2>&1")
    until(lambda: log.exists() and "is up" in log.read_text(), "the job's actor")
    code, said = release(ray, "--actor", "server", "--yes")
    assert (code, "submitted as serving, still running" in said) == (0, True)
    assert re.search(r"User +alice\n", said)
    until(lambda: f"Release by {getpass.getuser()}@" in log.read_text(), "the driver's warning")
    until_all_free(ray)


def serves_replicas_and_groups_are_refused_and_get_no_advice(ray):
    with job_that_finishes(ray) as job:
        job.run(DEPLOYMENT)
    ray.queue("waiter")
    replica, group = until_holders(ray, lambda found: len(found) == 2 and found[1].get("inside"))
    [shard] = until_holders(ray, lambda found: found[1]["inside"][0]["id"])[1]["inside"]
    assert [each["managed_by"] for each in (replica, group, shard)] == ["serve"] * 3
    assert advice(ray, **AT_ONCE) == []
    for flag, holder in (("--actor", replica), ("--group", group), ("--actor", shard)):
        code, said = release(ray, flag, holder["id"], "--yes")
        assert (code, "belongs to Ray Serve" in said, "lower the deployment's" in said) == (1, 1, 1)
    assert (alive(replica["pid"]), alive(shard["pid"])) == (True, True)
    ray.give_up("waiter")
    ray.driver.run("from ray import serve; serve.shutdown()")
    until_all_free(ray)


def a_supervisor_is_shown_as_its_job_and_refused_after_a_failover_too(ray):
    submit(ray, "nightly", "SECRET=hunter2 sleep 3600", entrypoint_num_gpus=2)
    ray.fail_over()
    ray.queue("second waiter")
    seen_by_the_gcs(ray, lambda load: load.queued)
    [job] = holders(ray)
    shown = [job[key] for key in ("name", "submission_id", "job_status", "job_finished", "user")]
    assert shown == ["nightly", "nightly", "RUNNING", False, "alice"]
    table = gpus(ray)
    assert re.search(r"2 job +nightly .* RUNNING", table)
    assert advice(ray, **AT_ONCE) == []
    code, said = release(ray, "--actor", "nightly", "--yes")
    assert (code, "supervises the submitted job nightly" in said) == (1, True)
    assert (alive(job["pid"]), "hunter2" in said + table + json.dumps(job)) == (True, False)


def test_release_ends_only_what_was_named_shown_and_confirmed():
    with ray_cluster(NODE) as ray:
        ray.driver.run(PRELUDE)
        the_advised_command_ends_an_unnamed_restartable_actor_for_good(ray)
        nothing_ends_without_one_match_and_a_yes(ray)
        a_group_ends_with_the_restartable_actor_and_the_task_inside(ray)


@pytest.mark.long
@pytest.mark.parametrize("version", VERSIONS)
def test_release_on_the_oldest_and_the_newest_ray(version):
    with cluster_with_serve(version, NODE) as ray:
        ray.driver.run(PRELUDE)
        the_advised_command_ends_an_unnamed_restartable_actor_for_good(ray)
        a_group_ends_with_the_restartable_actor_and_the_task_inside(ray)
        a_name_that_has_passed_to_another_actor_ends_nothing(ray)
        a_submitted_jobs_user_is_shown_and_its_driver_is_warned(ray)


@pytest.mark.long
@pytest.mark.parametrize("version", VERSIONS)
def test_serve_and_a_jobs_supervisor_are_never_released_or_called_forgotten(version):
    with cluster_with_serve(version, NODE) as ray:
        serves_replicas_and_groups_are_refused_and_get_no_advice(ray)
        a_supervisor_is_shown_as_its_job_and_refused_after_a_failover_too(ray)


@pytest.mark.long
def test_the_workers_of_train_and_data_are_refused():
    with cluster_with_serve("2.61.0", NODE) as ray:
        Driver.on(ray.cluster, ray.node).run(
            "import threading, time, ray.data, ray.train\n"
            "from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer\n"
            "scaling = ray.train.ScalingConfig(num_workers=1, use_gpu=True)\n"
            "trainer = DataParallelTrainer(lambda: time.sleep(3600), scaling_config=scaling)\n"
            "Slow = type('Slow', (), {'__call__': lambda self, batch: time.sleep(3600)})\n"
            "rows = ray.data.range(1).map_batches(Slow, num_gpus=1, batch_size=1, concurrency=1)\n"
            "for run in (trainer.fit, rows.take_all): threading.Thread(target=run).start()"
        )

        def have_started(found):
            return len(found) == 2 and found[0]["id"] and any(x["id"] for x in found[1]["inside"])

        mapper, group = until_holders(ray, have_started)
        wanted = [("--actor", mapper, "Data"), ("--group", group, "Train")]
        for flag, holder, library in [*wanted, ("--actor", group["inside"][0], "Train")]:
            code, said = release(ray, flag, holder["id"], "--yes")
            assert (code, f"belongs to Ray {library}" in said) == (1, True)


@pytest.mark.long
def test_a_release_after_a_failover_ends_the_worker_that_the_new_gcs_leaves_running():
    with old_ray_cluster("2.52.1") as ray:
        pid = ray.occupy("A", "max_restarts=-1")
        ray.fail_over()
        code, said = release(ray, "--actor", "A", "--yes")
        assert (code, "Free now: 1 GPU" in said) == (0, True)
        until_ended(pid)


@pytest.mark.long
def test_a_release_whose_gpu_goes_to_a_stale_request_is_no_success(ray):
    ray.occupy("A")
    ray.queue("B")
    ray.fail_over()
    code, said = release(ray, "--actor", "A", "--yes")
    assert (code, "a leak may have taken it" in said, "Released" in said) == (2, True, False)
    assert records(ray)[-1]["reason"] == "ReleaseUnconfirmed"
