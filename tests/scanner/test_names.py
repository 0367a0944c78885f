"""Tests that a finding names its job and user, and that looking them up never harms a reap."""

import asyncio
import shlex
from dataclasses import replace

import pytest
import typer

from lease_reaper.cli.app import app
from lease_reaper.kinds.registry import KINDS
from lease_reaper.model.errors import Cause, GcsError
from lease_reaper.model.jobs import Job
from lease_reaper.model.names import ClusterNames
from lease_reaper.model.outcomes import Outcome
from lease_reaper.model.policy import Policy
from lease_reaper.views.documents import finding_document
from lease_reaper.views.next_steps import next_step
from tests.interface.event_reasons import posted_for
from tests.support.model import JOB, World

NIGHTLY = Job(JOB, submission_id="nightly-7", user="alice")
# The job of each actor that the model makes wait.
WAITERS = Job("aaaaaaaa", submission_id="rollout-2", user="bob")


def leak_that_blocks_an_actor(world, node):
    world.jobs = {JOB: NIGHTLY, WAITERS.id: WAITERS}
    world.orphan(node, job_id=JOB)
    world.waiting_actor(node)
    node.ask()


@pytest.mark.looptime
async def test_the_json_and_the_event_have_the_names_that_people_know(world, node):
    world.policy = Policy()
    resources = {**node.node.resources, "accelerator_type:H100": 1}
    node.node = replace(node.node, resources=resources, worker_group="gpu")
    leak_that_blocks_an_actor(world, node)
    world.jobs[JOB] = replace(NIGHTLY, user="alice\n\x1b[31m")
    [finding] = map(finding_document, (await world.run(60)).findings)
    names = [finding[key] for key in ("job_id", "submission_id", "worker_group", "gpu_model")]
    assert names == [JOB, "nightly-7", "gpu", "H100"]
    [event] = await posted_for(world.events)
    assert "It blocks actor Model (job rollout-2, user bob), waiting for" in event["message"]
    whose = r"It belongs to job nightly-7, user alice\n\x1b[31m."
    assert f"{whose} Its node has worker group gpu, GPU model H100." in event["message"]


def refuse():
    raise GcsError(Cause.TOO_LARGE, "The job table is too large.")


@pytest.mark.looptime
@pytest.mark.parametrize("fault", [lambda: asyncio.sleep(1000), refuse, lambda: 1 / 0])
async def test_a_job_table_that_hangs_or_fails_does_not_delay_a_kill(world, node, fault):
    undisturbed = World()
    world.before["jobs"] += [fault] * 10
    for each, raylet in (world, node), (undisturbed, undisturbed.add_node()):
        leak_that_blocks_an_actor(each, raylet)
    await asyncio.gather(world.run(60), undisturbed.run(60))
    await undisturbed.close()
    assert "jobs" in world.calls
    assert world.seconds_to_kill() <= undisturbed.seconds_to_kill() + 0.01
    [reaped] = map(finding_document, world.changes_to(Outcome.REAPED))
    assert (reaped["job_id"], reaped["user"]) == (JOB, None)
    assert [each["name"] for each in reaped["blocks"]] == ["Model"]


@pytest.mark.looptime
async def test_a_failed_lookup_is_logged_and_tried_again(world, node, caplog):
    world.policy, world.jobs = Policy(), {JOB: NIGHTLY}
    world.before["jobs"].append(refuse)
    world.orphan(node, job_id=JOB)
    [finding] = (await world.run(200)).findings
    assert (finding.job, world.calls.count("jobs")) == (None, 1)
    assert "lack their job's name and user" in caplog.text
    [finding] = (await world.run(200)).findings
    assert finding.job == NIGHTLY


@pytest.mark.looptime
async def test_a_sidecar_reads_the_job_table_once_for_a_finding_and_never_otherwise(world, node):
    world.policy, world.jobs = Policy(), {JOB: NIGHTLY}
    world.healthy_actor(node, resources={}, job_id=JOB)
    await world.run(600, reads_one_node=True)
    assert "jobs" not in world.calls
    leak_that_blocks_an_actor(world, node)
    [finding] = (await world.run(1200)).findings
    assert (finding.job, finding.blocks[0].user, world.calls.count("jobs")) == (NIGHTLY, "bob", 1)


@pytest.mark.parametrize("outcome", [each for each in Outcome if each.is_leaking])
@pytest.mark.parametrize("kind", [each.name for each in KINDS if not each.is_advice])
def test_every_leak_has_a_next_step_whose_command_parses_and_kills_nothing(kind, outcome):
    assert next_step(kind, outcome, ClusterNames())
    step = next_step(kind, outcome, ClusterNames(arguments="ray -n team"))
    program, name, *flags = shlex.split(step.split("`")[1])
    command = typer.main.get_command(app).commands[name]
    given = command.make_context(name, flags).params
    assert (program, given["name"], given["namespace"]) == ("lease-reaper", "ray", "team")
    assert name in ("scan", "gpus")
    assert not given.get("enforce")
