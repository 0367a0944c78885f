"""Tests on real Ray of why work waits. Two nodes have 4 CPUs and 4 GPUs each, in two pools."""

import json

import pytest

from tests.real_ray.pools import pools
from tests.support import product
from tests.support.waiting import eventually

T4 = {"accelerator_type:T4": 1}


def two_pools(cluster):
    # More than the head has, which is all the memory of this machine.
    memory = f"--memory={800 * 2**30}"
    cluster.add("node-a", {"pool": "red"}, memory, **T4)
    cluster.add("node-b", {"pool": "blue"}, memory, **T4)
    cluster.connect()
    return cluster


@pytest.fixture(scope="module")
def shared():
    with pools() as cluster:
        yield two_pools(cluster)


@pytest.fixture
def ray(shared):
    shared.clear()
    return shared


def run(ray, command, *arguments):
    done = product.run(command, "--address", ray.cluster.address, *arguments, env=ray.cluster.env)
    print(done.stdout if "json" not in arguments else "", done.stderr)
    return done


def expect(ray, **wanted):
    """Wait until `why` gives each name its cause and these words. Returns the entries by name."""
    found = {}

    def check():
        found.clear()
        answer = json.loads(run(ray, "why", "--output", "json").stdout)
        found.update((each["name"], each) for each in answer["waiting"])
        seen = {name: (each["cause"], each["reason"]) for name, each in found.items()}
        for name, (cause, *words) in wanted.items():
            assert seen.get(name, [None])[0] == cause, (name, seen)
            assert all(each in seen[name][1] for each in words), (name, seen[name])

    eventually(check, timeout=90)
    run(ray, "why")
    return found


def ask_for_what_any_ray_can_explain(ray):
    ray.occupy("trainer", "num_gpus=4, scheduling_strategy=On(ids['node-a'], False)")
    ray.driver.run(
        "actor('rollout', num_gpus=1, scheduling_strategy=On(ids['node-a'], False))\n"
        "actor('soft', num_gpus=2, scheduling_strategy=On(ids['node-a'], True))\n"
        "actor('h100', num_gpus=1, accelerator_type='H100')\n"
        "actor('huge', num_gpus=1, memory=900 * 2**30)\n"
        "actor('licensed', resources={'licence': 1})\n"
        "old_style = NodeLabelSchedulingStrategy({'pool': In('green')})\n"
        "actor('hidden', num_gpus=3, scheduling_strategy=old_style)\n"
        "group('vllm', [{'GPU': 1, 'node:10.9.8.7': 0.001}, {'GPU': 1}])\n"
        "group('spread', [{'GPU': 1}] * 3, 'STRICT_SPREAD')\n"
        "group('packed', [{'GPU': 3}] * 2, 'STRICT_PACK')\n"
        "actor('member', num_gpus=1, scheduling_strategy=Inside(groups['spread'], 1))\n"
    )
    return {
        "rollout": ("pinned", "0 of 4 GPU free (actor trainer holds 4 GPU)", "has 4 GPU free"),
        "soft": ("pinned",),
        "h100": ("no-such-accelerator", "H100; they have T4"),
        "huge": ("too-large", "no node has 900 GiB of memory; the largest has 800 GiB"),
        "licensed": ("no-such-resource", "no node has any licence"),
        "hidden": ("unknown", "does not publish"),
        "vllm": ("no-such-node", "bundle 0 is tied to 10.9.8.7, which is no node's address"),
        "spread": ("too-few-nodes", "needs 3 nodes", "only 2"),
        "packed": ("too-large", "6 GPU", "STRICT_PACK"),
        "member": ("group-not-placed", "group spread is not placed: it needs 3 nodes"),
    }


def test_each_way_of_asking_gets_its_own_cause_beside_four_free_gpus(ray):
    wanted = ask_for_what_any_ray_can_explain(ray)
    ray.driver.run(
        "actor('green', num_gpus=1, label_selector={'pool': 'green'})\n"
        "actor('red', num_gpus=1, label_selector={'pool': '!blue'})\n"
        "task('pinned_task', num_gpus=0.5, scheduling_strategy=On(ids['node-a'], False))\n"
        "task('green_task', num_gpus=1, label_selector={'pool': 'in(green, blue)'})\n"
    )
    found = expect(
        ray,
        **wanted,
        green=("no-such-label", "no node has pool=green; the values of pool are blue and red"),
        red=("full", "node-a", "actor trainer holds 4 GPU"),
        pinned_task=("pinned", "node-a"),
        green_task=("no-such-label", "a space after a comma"),
    )
    assert len(found) == len(wanted) + 4
    assert all(
        sum(x["count"] for x in found[name]["verdicts"]) == 3 for name in ("h100", "rollout")
    )

    gpus = json.loads(run(ray, "gpus", "--output", "json").stdout)
    assert {x["name"]: x["reason"] for x in gpus["waiting"]} == {
        name: each["reason"] for name, each in found.items() if name != "licensed"
    }
    assert "node affinity for node-a" in run(ray, "why", "rollout").stdout
    assert "Not waiting: actor trainer" in run(ray, "why", "trainer").stdout
    assert run(ray, "why", "nobody").returncode == 1

    _, scanned = product.scan(ray.cluster)
    advice = {x["blocks"][0]["name"]: x for x in scanned["findings"]}
    assert {"green", "h100", "huge", "spread", "vllm"} <= advice.keys()
    assert advice.keys().isdisjoint({"red", "hidden", "member"})
    assert all((x["resources"], x["pod"]) == ({}, None) for x in advice.values())


def test_creators_that_hold_what_their_own_work_needs_are_in_a_deadlock(ray):
    for name in ("one", "two"):
        ray.occupy(name, "num_gpus=4")
    ray.driver.run(
        "actors['one'].make_group.remote('first', [{'GPU': 4}])\nactor('late', num_gpus=1)"
    )
    expect(ray, first=("full", "all 8 GPU"), late=("full",))
    ray.driver.run("actors['two'].make_group.remote('second', [{'GPU': 4}])")
    expect(ray, first=("deadlock", "actor one, holds 4 GPU"), second=("deadlock",), late=("full",))


@pytest.mark.long
def test_tasks_that_hold_what_their_subtasks_need_are_in_a_deadlock(ray):
    ray.driver.run(
        "for pool in ('red', 'blue'):\n"
        "    options = {'num_gpus': 4, 'label_selector': {'pool': pool}}\n"
        "    tasks.append(parent.options(**options).remote(name=pool, **options))"
    )
    expect(ray, red=("deadlock", "task parent, holds 4 GPU"), blue=("deadlock",))


@pytest.mark.long
def test_a_fraction_stays_queued_on_shared_devices_although_another_node_is_empty(ray):
    ray.occupy("full", "num_gpus=4, scheduling_strategy=On(ids['node-b'], False)")
    for number in range(4):
        ray.occupy(f"part{number}", "num_gpus=0.6")
    ray.driver.run("actor('fifth', num_gpus=0.6)")
    expect(ray, fifth=("devices-shared", "node-a", "0.4 free on each GPU"))
    ray.driver.run("ray.kill(actors.pop('full'))")
    expect(ray, fifth=("not-moved", "queued on node-a, which has 0.4 free on each", "4 GPU free"))


@pytest.mark.long
def test_work_inside_a_group_waits_for_its_bundle_or_for_a_group_that_is_gone(ray):
    ray.driver.run("group('pair', [{'CPU': 1, 'GPU': 1}])\ngroup('gone', [{'GPU': 1}])")
    ray.occupy("loader", "num_cpus=1, scheduling_strategy=Inside(groups['pair'], 0)")
    ray.occupy("undead", "num_gpus=1, max_restarts=-1, scheduling_strategy=Inside(groups['gone'])")
    ray.driver.run(
        "actor('learner', num_cpus=1, num_gpus=1, scheduling_strategy=Inside(groups['pair'], 0))\n"
        "ray.util.remove_placement_group(groups.pop('gone'))\n"
        "task('never', num_gpus=9)\n"
        "@ray.remote(num_gpus=1)\n"
        "class Needy:\n"
        "    def __init__(self, argument): pass\n"
        "actors['needy'] = Needy.options(name='needy').remote(tasks[-1])"
    )
    expect(
        ray,
        learner=("bundle-full", "(actor loader holds 1 CPU); its GPU is free"),
        undead=("group-removed", "gone has been removed"),
        needy=("arguments",),
    )
    assert "(empty)" not in run(ray, "gpus").stdout


@pytest.mark.long
def test_21000_waiting_tasks_are_counted_and_the_cut_list_says_so(ray):
    ray.driver.run("wide = nap.options(num_gpus=5)\ntasks += [wide.remote() for _ in range(21000)]")

    def check():
        gpus = json.loads(run(ray, "gpus", "--output", "json").stdout)
        assert (gpus["waiting_count"], len(gpus["waiting"]) < 21000) == (21000, True)
        assert "21000 waiting" in run(ray, "gpus").stdout
        assert "that Ray does not name" in run(ray, "why").stdout

    eventually(check)
    # Cancelling the tasks one by one takes minutes.
    ray.driver.run("ray.shutdown()")
    ray.connect()


@pytest.mark.long
def test_a_worker_that_never_registers_and_a_draining_node_are_named(tmp_path):
    script = tmp_path / "python"
    script.write_text("#!/bin/sh\nexec sleep 600\n")
    script.chmod(0o755)
    with pools() as ray:
        two_pools(ray)
        ray.driver.run("group('blue', [{'GPU': 2}], bundle_label_selector=[{'pool': 'blue'}])")
        ray.occupy("tenant", "num_gpus=1, scheduling_strategy=Inside(groups['blue'])")
        ray.drain("node-b")
        ray.driver.run(f"actor('stuck', num_gpus=4, runtime_env={{'py_executable': '{script}'}})")
        expect(ray, stuck=("starting", "node-a"))
        # None of these wants node-a's GPUs, which Ray frees for a moment when it gives up a worker.
        ray.driver.run(
            "actor('only_blue', num_gpus=1, label_selector={'pool': 'blue'})\n"
            "actor('inside', num_gpus=1, scheduling_strategy=Inside(groups['blue']))\n"
            "group('both', [{'CPU': 1}] * 2, 'STRICT_SPREAD')"
        )
        found = expect(
            ray,
            stuck=("worker-not-registered", "over a minute"),
            only_blue=("draining", "node-b"),
            inside=("draining", "node-b"),
            both=("draining", "node-b"),
        )
        assert None not in (found["stuck"]["since"], found["stuck"]["job_id"])


@pytest.mark.long
def test_a_serve_replica_waits_for_its_limit_per_node_in_each_of_two_applications():
    with pools("libraries") as ray:
        two_pools(ray).driver.run(
            "from ray import serve\n"
            "serve.start(proxy_location='Disabled')\n"
            "gpu = {'num_gpus': 1}\n"
            "@serve.deployment(num_replicas=3, max_replicas_per_node=1, ray_actor_options=gpu)\n"
            "class Llm: pass\n"
            "for name in ('chat', 'search'):\n"
            "    serve._run(Llm.bind(), name=name, route_prefix=None, _blocking=False)"
        )

        def check():
            waiting = json.loads(run(ray, "why", "--output", "json").stdout)["waiting"]
            assert sorted((x["application"], x["cause"]) for x in waiting) == [
                ("chat", "replica-limit"),
                ("search", "replica-limit"),
            ]
            assert "allows 1 replica of it per node" in waiting[0]["reason"]
            assert run(ray, "gpus").stdout.count("max_replicas_per_node") == 2

        eventually(check)


@pytest.mark.long
@pytest.mark.parametrize("version", ["2.9.3", "2.40.0"])
def test_an_old_ray_gets_the_same_causes(version):
    with pools(version) as ray:
        wanted = ask_for_what_any_ray_can_explain(two_pools(ray))
        ray.driver.run("for _ in range(300): task('wide', num_gpus=5)")
        # Only a later Ray can list task events by state, and so names its waiting tasks.
        expect(ray, **wanted, unknown=("too-large",))
        eventually(lambda: check_count(ray, len(wanted) + 300))


def check_count(ray, count):
    assert json.loads(run(ray, "why", "--output", "json").stdout)["waiting_count"] == count
