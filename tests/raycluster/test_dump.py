"""Tests the dump parser on real dumps, which were taken during a leak on several Ray versions."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lease_reaper.account.balance import Balance, Reservation
from lease_reaper.model.dump import Grant
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.resources import plain
from lease_reaper.raycluster.dump import parse_dump
from tests.support.tiers import ROOT

DUMPS = {path.stem: path.read_bytes() for path in (ROOT / "tests/data/dumps").iterdir()}
NEWEST = DUMPS["ray-2.61.0"]
PIDS = {"2.9.3": 116, "2.34.0": 137, "2.46.0": 148, "2.52.1": 97}
PIDS |= {"2.55.1": 123, "2.58.0": 144, "2.61.0": 142}


def changed(old, new):
    assert old.encode() in NEWEST
    return NEWEST.replace(old.encode(), new.encode())


@pytest.mark.parametrize(("version", "pid"), PIDS.items())
def test_the_dump_of_each_ray_version_is_parsed_in_whole_units(version, pid):
    dump = parse_dump(DUMPS[f"ray-{version}"])
    [lease] = dump.leases
    assert (lease.class_name, lease.pid, lease.resources) == ("Holder", pid, {"GPU": 1, "CPU": 1})
    assert (lease.worker_id is None) == (version == "2.9.3")
    assert (dump.gcs_restarts, dump.draining, dump.starting) == (1, False, 0)


def test_a_placement_groups_resources_get_their_plain_names():
    leases = parse_dump(DUMPS["ray-2.61.0-placement-group"]).leases
    held = {lease.class_name: plain(lease.resources) for lease in leases}
    assert held == {"Holder": {"slot": 1}, "Größe": {"CPU": 0.5}}


def test_a_gpu_under_both_of_its_group_names_is_one_gpu():
    group = "7c5634e543f728974a7237b79c2e01000000"
    held = {f"GPU_group_{group}": 1, f"GPU_group_0_{group}": 1, f"bundle_group_0_{group}": 0.001}
    assert plain(held) == {"GPU": 1}


def test_the_queues_and_the_drain_flag_are_read():
    assert parse_dump(NEWEST).queued == 1
    assert (
        parse_dump(changed("Infeasible queue length: 0", "Infeasible queue length: 2")).queued == 3
    )
    assert parse_dump(changed("is_draining: 0", "is_draining: 1")).draining
    assert parse_dump(changed("for_workers: 0", "for_workers: 1")).starting == 1


def test_the_prefix_that_an_old_dashboard_adds_does_not_change_the_dump():
    assert parse_dump(b"1" + NEWEST) == parse_dump(NEWEST)


@pytest.mark.parametrize("name", DUMPS)
def test_a_truncated_dump_is_never_read_as_a_node_without_leases(name):
    whole = DUMPS[name]
    last_line = whole.rindex(b"DebugString() time ms: ") + len(b"DebugString() time ms: ")
    for length in range(last_line + 1):
        with pytest.raises(ReadError):
            parse_dump(whole[:length])
    # A dump that is cut any later lacks only digits of its last number, and is still usable.
    assert parse_dump(whole[: last_line + 1]).leases == parse_dump(whole).leases


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Resource usage {", "Lease usage {"),
        ("actor_or_task", "callable="),
        (" pid=142", " process=142"),
        ("{GPU: 1, CPU: 1}\n", "{GPU: one}\n"),
        ("{GPU: 1, CPU: 1}\n", "{GPU: inf}\n"),
        ("node:127.0.0.3: 1,", "node:127.0.0.3: 100,"),
        ("Grant queue length", "Lease queue length"),
        ("is_draining", "is_leaving"),
        ("Local resources", "Own resources"),
        ("GPU: [0]", "GPU: [none]"),
        ("Node ID: 7d", "Node ID: "),
    ],
)
def test_a_dump_in_an_unknown_format_is_refused(old, new):
    with pytest.raises(ReadError) as refused:
        parse_dump(changed(old, new))
    assert refused.value.cause is Cause.UNSUPPORTED


@pytest.mark.parametrize(("workers", "idle", "unlisted"), [(3, 0, 2), (200, 199, 0), (200, 198, 1)])
def test_the_counts_show_how_many_workers_the_list_leaves_out(workers, idle, unlisted):
    text = changed("num PYTHON workers: 1", f"num PYTHON workers: {workers}")
    dump = parse_dump(text.replace(b"num idle workers: 0", b"num idle workers: %d" % idle))
    assert dump.unlisted_workers == unlisted


@pytest.mark.parametrize("name", DUMPS)
def test_the_leases_of_each_real_dump_explain_exactly_the_resources_in_use(name):
    dump = parse_dump(DUMPS[name])
    assert Balance.of(dump).adds_up
    first, *rest = dump.leases
    assert Balance.of(replace(dump, leases=rest)).unlisted == plain(first.resources)


def test_a_lease_inside_a_bundle_counts_once_and_is_unexplained_if_unlisted():
    dump = parse_dump(DUMPS["ray-2.61.0-placement-group"])
    assert list(Balance.of(dump).reservations.values()) == [Reservation({"CPU": 1}, {0}, True)]
    assert Balance.of(replace(dump, leases=dump.leases[:1])).unlisted == {"CPU": 0.5}


@pytest.mark.parametrize("version", sorted(PIDS.keys() - {"2.52.1", "2.55.1"}))
def test_each_version_counts_the_grant_of_a_stale_lease(version):
    starting = DUMPS[f"ray-{version}"].replace(b"for_workers: 0", b"for_workers: 1")
    assert parse_dump(starting).grants == [Grant("Holder.__init__", {"GPU": 1, "CPU": 1})]


@pytest.mark.parametrize("old", ["by scheduling class", "resource_set=", "{depth="])
def test_grants_in_an_unknown_format_are_unknown_and_not_an_empty_list(old):
    dump = parse_dump(changed(old, "x").replace(b"for_workers: 0", b"for_workers: 1"))
    assert (dump.grants, len(dump.leases)) == (None, 1)


@pytest.mark.parametrize("name", ['a "b" pid=1', "two\nlines", "}\n}", "\x1b[2J", "=1+1"])
def test_a_class_name_that_looks_like_dump_syntax_is_parsed_as_a_name(name):
    [lease] = parse_dump(changed("actor_or_taskHolder", f"actor_or_task={name}")).leases
    assert (lease.class_name, lease.pid) == (name, 142)


def test_a_task_called_init_is_not_taken_for_a_constructor():
    [lease] = parse_dump(changed("Holder.__init__", "__init__")).leases
    assert lease.class_name is None


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.integers(0, 3500), st.integers(0, 40), st.text(max_size=20))
def test_a_damaged_dump_is_refused_or_still_shows_a_lease(start, length, noise):
    try:
        dump = parse_dump(NEWEST[:start] + noise.encode() + NEWEST[start + length :])
    except ReadError:
        return
    assert dump.leases


@pytest.mark.parametrize("name", DUMPS)
def test_the_earlier_dumps_leases_are_reused_only_if_their_lines_are_the_same(name):
    content = DUMPS[name]
    earlier = parse_dump(content)
    later = parse_dump(content.replace(b"time ms: ", b"time ms: 1"), earlier)
    assert (later.leases is earlier.leases, later.digest == earlier.digest) == (True, False)
    changed = content.replace(b" pid=", b" pid=1")
    assert parse_dump(changed, earlier).leases == parse_dump(changed).leases != earlier.leases


@pytest.mark.parametrize("name", DUMPS)
def test_free_amounts_that_change_under_the_same_leases_are_read_again(name):
    """Reserving or returning a placement group's bundle changes the free amounts, but no lease."""
    content = DUMPS[name]
    earlier = parse_dump(content)
    changed = re.sub(rb'("available": *\{[^}]*?CPU: \[)', rb"\g<1>1", content, count=1)
    assert parse_dump(changed, earlier).free == parse_dump(changed).free != earlier.free
