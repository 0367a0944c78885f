"""The parser, on real dumps that were taken during a leak."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lease_reaper.core.errors import Cause, ReadError
from lease_reaper.core.facts import Gcs
from lease_reaper.core.resources import plain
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
def test_each_version_reads_in_real_units(version, pid):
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


def test_the_prefix_of_an_old_dashboard_is_no_new_dump():
    assert parse_dump(b"1" + NEWEST) == parse_dump(NEWEST)


@pytest.mark.parametrize("name", DUMPS)
def test_no_truncation_reads_as_a_clean_node(name):
    whole = DUMPS[name]
    last_line = whole.rindex(b"DebugString() time ms: ") + len(b"DebugString() time ms: ")
    for length in range(last_line + 1):
        with pytest.raises(ReadError):
            parse_dump(whole[:length])
    # Past that point only digits of the last number are missing.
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
        ("Node ID: 7d", "Node ID: "),
    ],
)
def test_a_changed_format_is_refused(old, new):
    with pytest.raises(ReadError) as refused:
        parse_dump(changed(old, new))
    assert refused.value.cause is Cause.UNSUPPORTED


@pytest.mark.parametrize(
    ("workers", "idle", "omits"), [(128, 0, False), (200, 199, False), (200, 198, True)]
)
def test_a_long_list_may_be_cut_unless_every_worker_is_accounted_for(workers, idle, omits):
    text = changed("num PYTHON workers: 1", f"num PYTHON workers: {workers}")
    dump = parse_dump(text.replace(b"num idle workers: 0", b"num idle workers: %d" % idle))
    assert dump.may_omit_leases(Gcs("cluster", "1")) == omits


@pytest.mark.parametrize("name", ['a "b" pid=1', "two\nlines", "}\n}", "\x1b[2J", "=1+1"])
def test_an_odd_class_name_stays_a_name(name):
    [lease] = parse_dump(changed("actor_or_taskHolder", f"actor_or_task={name}")).leases
    assert (lease.class_name, lease.pid) == (name, 142)


def test_a_task_called_init_is_no_constructor():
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
