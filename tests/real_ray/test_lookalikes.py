"""Tests that healthy work which looks leaked is never killed. That is worse than a missed leak."""

from pathlib import Path

from lease_reaper.demo.driver import Driver
from lease_reaper.kinds.live_grant import could_be_for
from tests.support.local_ray import QUICK, process_named, ray_cluster
from tests.support.product import Service
from tests.support.waiting import until

FINISHED_JOB = """
class Parent:
    def adopt(self):
        self.child = ray.remote(Model).options(name="child-of-a-finished-job").remote()
        return ray.get(self.child.pid.remote())
parent = ray.remote(Parent).options(name="parent", lifetime="detached").remote()
ray.get(parent.adopt.remote())
ray.shutdown()
"""


ODD_ACTORS = """
def nested():
    class Inner(Model): pass
    return Inner
classes = [nested(), type("ServeReplica:qwen2.5:Modèle", (Model,), {})]
odd = {"num_cpus": 0.0123, "memory": 1234567, "resources": {"odd": 1234.5678}}
odd_actors = [ray.remote(each).options(**odd).remote() for each in classes]
ray.get([each.pid.remote() for each in odd_actors])
"""


def each_lease_could_be_for_its_own_actor(ray):
    """Check that each actor's row in the GCS and its lease agree on class and resources.

    If they named a class or a shape differently, a live grant would seem stale.
    """

    async def pairs(client, node):
        leases = {each.worker_id: each for each in (await client.dump(node)).leases}
        actors = await client.live_actors(whole=True)
        found = [(leases[x.worker_id], x) for x in actors if x.worker_id in leases]
        return found if sum("odd" in x.resources for _, x in found) == 2 else None

    ray.driver.run(ODD_ACTORS)
    found = until(lambda: ray.read(pairs), "the odd actors' leases")
    assert [pair for pair in found if not could_be_for(*pair)] == []
    assert not all(could_be_for(lease, actor) for lease, _ in found for _, actor in found)


def lookalikes_survive(cluster, tmp_path):
    """Check that every look-alike survives a reaper, and return how many this Ray has."""
    gate = tmp_path / "gate"

    def reached(*names):
        until(lambda: all(Path(f"{gate}.{name}").exists() for name in names), names)

    # These are far shorter than the defaults. Only the zombie's grace period must outlast a real
    # shutdown.
    eager = {**QUICK, "stale_lease_grace_seconds": 2, "reap_unresponsive_workers": True}
    patient_start = {"worker_register_timeout_seconds": 600}
    with cluster({"cpus": 5, "slot": 1, "odd": 3000}, patient_start) as ray:
        Driver.on(ray.cluster, ray.node).run(FINISHED_JOB)
        arguments = ("watch", "--address", ray.cluster.address, "--enforce")
        with Service(tmp_path, *arguments, env=ray.cluster.env, **eager) as watch:
            source = Path(__file__).with_name("lookalikes.py").read_text()
            ray.driver.run(f"GATE = {str(gate)!r}\n{source}\nbefore_failover()")
            reached("task-called-init", "blocked", "borrower")
            ray.occupy("A", "num_cpus=0")
            ray.queue("B", options="num_cpus=0")
            ray.fail_over()
            begun = ray.driver.run("after_failover()")
            reached(*begun)
            assert process_named(ray.node, "ray::IDLE_Spill")

            each_lease_could_be_for_its_own_actor(ray)

            # A real leak beside the look-alikes shows that the reaper is judging this node.
            ray.end("A")
            orphan = watch.finding(outcome="reaped")["pid"]
            if "shutting-down" in begun:
                reached("shut-down")
            gate.touch()
            results = ray.driver.run("results()")
            assert [name for name, right in results.items() if not right] == []
            assert ray.driver.until("pid_of('B')", "actor B") != orphan
        assert watch.killed_pids() == [orphan]
        findings = [line["finding"] for line in watch.logged("finding")]
        shown = {(x["kind"], x["pid"]) for x in findings if x["outcome"] != "suspect"}
        assert shown - {("stale-request", None)} == {("stale-lease", orphan)}
    return len(results)


def test_every_lookalike_runs_to_its_result_beside_an_enforcing_reaper(tmp_path):
    assert lookalikes_survive(ray_cluster, tmp_path) == 11
