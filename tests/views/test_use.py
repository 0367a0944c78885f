"""Tests of how the `gpus` table shows each holder's owner and use."""

from dataclasses import replace

from rich.cells import cell_len

from lease_reaper.account.holders import Allocation, Holder, NodeAllocation
from lease_reaper.model.facts import Node
from lease_reaper.model.use import Use, UseState
from lease_reaper.model.waiting import Type
from tests.views.test_gpus import printed
from tests.views.test_odd_names import ODD

BUSY, IDLE = Use(UseState.BUSY, 99.8), Use(UseState.IDLE, 0, idle_seconds=119 * 60)
NODE = Node("a", "10.0.0.1", resources={"accelerator_type:H100": 1}, pod="pod", worker_group="big")
MODEL = Holder(Type.ACTOR, "Model", 1, job_id="03000000", since=-119 * 60)


def lines_of(*holders, node=NODE, **fields):
    holders = [replace(each, devices=[slot]) for slot, each in enumerate(holders)]
    account = NodeAllocation(node, 8, 8 - len(holders), 0, holders, 8, **fields)
    lines = printed(Allocation("GPU", [account])).splitlines()
    assert max(map(cell_len, lines)) <= 80
    return lines


def test_holders_that_are_alike_share_a_row_only_if_their_use_is_the_same():
    unknown = Use(reason="it is new")
    holders = (replace(MODEL, use=use) for use in (BUSY, BUSY, IDLE, unknown))
    assert lines_of(*holders, busy_without_a_holder=[7])[:9] == [
        "4 of 8 GPU in use on 1 node, 1 idle.",
        "",
        "pod  [AAAA....]  4 of 8 in use  H100, worker group big",
        "      1 actor    Model               #2     job 03000000          119m idle 119m",
        "      1 actor    Model               #3     job 03000000          119m unknown",
        "      2 actor    Model x2            #0-1   job 03000000          119m busy 100%",
        "  Working without a holder: #7. Look for a process that was started outside Ray,",
        "    or without num_gpus.",
        "  Use unknown for Model: it is new.",
    ]


def test_a_job_is_named_by_its_user_and_its_whole_submission_id():
    short = replace(MODEL, name="A", user="bob", submission_id="nightly")
    long = replace(MODEL, name="B", user="alice", submission_id="raysubmit_0123456789abcdef")
    assert lines_of(short, replace(long, job_finished=False))[3:6] == [
        "      1 actor    A                       #0       bob, job nightly      119m",
        "      1 actor    B                       #1       alice                 119m",
        "                 job raysubmit_0123456789abcdef",
    ]


def test_the_table_says_how_to_measure_only_if_nothing_was_measured():
    assert "--sample" in lines_of(MODEL)[-1]
    assert "--sample" not in lines_of(replace(MODEL, use=BUSY))[-1]


def test_odd_users_jobs_and_worker_groups_stay_plain_text():
    holder = replace(MODEL, name=ODD, user=ODD, submission_id=ODD * 9, use=Use(reason="it is new"))
    lines = lines_of(holder, node=replace(NODE, worker_group=ODD * 9))
    assert all(line.isprintable() for line in lines)
