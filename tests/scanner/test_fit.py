"""Tests of the fit function and its reasons on plain values, for what needs many or rare nodes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lease_reaper.model.facts import Demand, Load, Loads
from lease_reaper.model.fit import Part, Request, Strategy, fits_on
from lease_reaper.model.labels import any_of, parse_selector
from lease_reaper.model.resources import REPLICA_LIMIT, describe, shape
from lease_reaper.model.rooms import Room, Rooms
from lease_reaper.model.waiting import Type, WaitCause, Waiting, WaitingWork
from lease_reaper.model.why.deadlocks import Creator, deadlocked
from lease_reaper.model.why.queues import Queues
from lease_reaper.model.why.reasons import Explainer
from lease_reaper.model.why.verdicts import Held

FOUR = {"GPU": 4, "CPU": 4}


def room(name, free=None, total=FOUR, labels=None, **fields):
    return Room(name, total, {**total, **(free or {})}, labels or {}, name=name, **fields)


def part(labels=None, **amounts):
    return Part.of(amounts, any_of(parse_selector(labels or {})))


def group(strategy, *parts, **fields):
    return Request(parts, strategy, indexes=tuple(range(len(parts))), **fields)


def explain(request, *rooms):
    found = Explainer(Rooms(rooms)).explain(request)
    return found and (found.cause, found.reason)


@pytest.mark.parametrize(
    ("rule", "allowed"),
    [
        ("red", ["red"]),
        ("!red", ["blue", None]),
        ("in(red,blue)", ["red", "blue"]),
        ("!in(red,blue)", [None]),
        ("in(red, blue)", ["red"]),
    ],
)
def test_a_selector_chooses_among_nodes_with_and_without_the_label(rule, allowed):
    request = Request((part({"pool": rule}, GPU=1),))
    nodes = {x: room("a", labels=x and {"pool": x}) for x in ("red", "blue", None)}
    assert [pool for pool, each in nodes.items() if fits_on(request, Rooms([each]))] == allowed


@pytest.mark.parametrize(("wanted", "fits"), [(0.5, True), (0.6, False), (1, False)])
def test_a_fraction_needs_one_device_and_a_whole_gpu_an_unused_one(wanted, fits):
    shared = room("a", {"GPU": 1.7}, devices={"GPU": (0.4, 0.4, 0.4, 0.5)})
    assert fits_on(Request((part(GPU=wanted),)), Rooms([shared])) is fits


def test_three_bundles_of_a_large_fraction_do_not_fit_two_gpus():
    cause, reason = explain(group(Strategy.PACK, *[part(GPU=0.6)] * 3), room("a", total={"GPU": 2}))
    assert (cause, "devices cannot hold these fractions" in reason) == ("too-large", True)


def test_a_group_with_a_topology_needs_enough_nodes_in_one_rack():
    racks = [room(name, labels={"rack": name[0]}) for name in ("a1", "b1", "b2")]
    two, three = (group(Strategy.PACK, *[part(GPU=4)] * n, same_label="rack") for n in (2, 3))
    assert explain(two, *racks) is None
    assert explain(three, *racks) == (
        "too-few-nodes",
        "no nodes that share one value of rack can take all of it",
    )


def test_a_strictly_spread_group_that_lost_a_node_cannot_use_those_that_it_still_has():
    request = group(Strategy.STRICT_SPREAD, part(GPU=1), taken_nodes=frozenset("a"))
    assert explain(request, room("a"))[0] == "too-few-nodes"
    assert explain(request, room("a"), room("b")) is None


def test_free_gpus_beside_busy_cpus_are_starved_and_scattered_ones_are_fragmented():
    request = Request((part(GPU=2, CPU=1),))
    assert explain(request, room("a", {"CPU": 0})) == (
        "starved",
        "enough GPU is free, but a has 0 of 4 CPU free",
    )
    assert explain(request, room("a", {"GPU": 1}), room("b", {"GPU": 1}))[0] == "fragmented"
    assert explain(request, room("a", {"GPU": 1}), room("b", {"GPU": 0}))[0] == "full"


def test_amounts_are_described_in_gib_and_an_accelerator_type_in_words():
    wanted = {"GPU": 1, "accelerator_type:H100": 0.001, "memory": 966367641600}
    assert describe(wanted) == "1 GPU (H100), 900 GiB of memory"


def pools(free_on_a=None, free_on_b=None):
    """Two nodes with T4s, in the pools red and blue, and a head with no GPU."""
    t4 = {**FOUR, "accelerator_type:T4": 1}
    return (
        room("a", free_on_a, {**t4, "node:10.0.0.1": 1}, {"pool": "red"}),
        room("b", free_on_b, {**t4, "node:10.0.0.2": 1}, {"pool": "blue"}),
        room("head", total={"CPU": 1, "node:10.0.0.3": 1}),
    )


def as_vllm_does(address):
    return group(Strategy.PACK, part(GPU=1, **{f"node:{address}": 0.001}), part(GPU=1))


NO_GPU, AT_THE_LIMIT = {"GPU": 0}, {f"{REPLICA_LIMIT}app:llm": 0}
REPLICA = Request((part(GPU=1, **{f"{REPLICA_LIMIT}app:llm": 1}),))
CASES = {
    "label": (
        Request((part({"pool": "green"}, GPU=1),)),
        pools(),
        "no-such-label: no node has pool=green; the values of pool are blue and red",
    ),
    "accelerator": (
        Request((part(GPU=1, **{"accelerator_type:H100": 0.001}),)),
        pools(),
        "no-such-accelerator: no node has the accelerator H100; they have T4",
    ),
    "absent address": (
        as_vllm_does("10.9.8.7"),
        pools(),
        "no-such-node: bundle 0 is tied to 10.9.8.7, which is no node's address; "
        "the addresses are 10.0.0.1, 10.0.0.2 and 10.0.0.3",
    ),
    "address of the head": (
        as_vllm_does("10.0.0.3"),
        pools(),
        "no-such-node: bundle 0 is tied to head, which has no GPU",
    ),
    "address of a full node": (
        as_vllm_does("10.0.0.1"),
        pools(NO_GPU),
        "full: bundle 0 has no room: the only node at 10.0.0.1 that could take it is a, "
        "which has 0 of 4 GPU free",
    ),
    "all of an address": (
        Request((part(GPU=1, **{"node:10.0.0.1": 1}),)),
        pools({"node:10.0.0.1": 0}),
        "full: the only node at 10.0.0.1 that could take it is a, "
        "which has 0 of 1 node:10.0.0.1 free",
    ),
    "memory beside a larger head": (
        Request((part(GPU=1, memory=900 * 2**30),)),
        [room("a", total={"GPU": 1, "memory": 2**33}), room("head", total={"memory": 2**35})],
        "too-large: no node has 900 GiB of memory; "
        "the largest has 8 GiB of memory, of the nodes that have any GPU",
    ),
    "strict spread": (
        group(Strategy.STRICT_SPREAD, *[part(GPU=1)] * 3),
        pools(),
        "too-few-nodes: it needs 3 nodes, one for each bundle (STRICT_SPREAD), "
        "and only 2 could take a bundle",
    ),
    "bundles of two sizes": (
        group(Strategy.PACK, part(GPU=1), part(GPU=4)),
        pools({"GPU": 3}, {"GPU": 3}),
        "fragmented: no node has room for a bundle of 4 GPU",
    ),
    "replica limit": (
        REPLICA,
        pools(AT_THE_LIMIT, AT_THE_LIMIT),
        "replica-limit: Serve allows 1 replica of it per node (max_replicas_per_node), "
        "and the 2 nodes that could take it have that many",
    ),
    "replica limit on full nodes": (
        REPLICA,
        pools(AT_THE_LIMIT | NO_GPU, AT_THE_LIMIT | NO_GPU),
        "replica-limit: Serve allows 1 replica of it per node (max_replicas_per_node), "
        "and the 2 nodes that could take it have that many",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_reason_names_the_deciding_fact_and_what_exists_instead(case):
    request, rooms, expected = CASES[case]
    assert ": ".join(explain(request, *rooms)) == expected


def test_work_that_names_no_bundle_must_still_fit_in_one_bundle():
    whole, first, second = (f"GPU_group_{at}{'ab' * 18}" for at in ("", "0_", "1_"))
    node = room("a", {whole: 2, first: 1, second: 1}, {whole: 4, first: 2, second: 2})
    request = Request((part(**{whole: 2}),))
    assert explain(request, node) == (
        "bundle-full",
        "its placement group on a has at most 1 GPU free in any one bundle",
    )
    assert explain(Request((part(**{whole: 1}),)), node) is None
    assert blocked(request, {whole: 1}, node)


def test_a_bundle_whose_gpu_is_free_names_the_actor_that_has_its_cpu():
    cpu, gpu = (f"{name}_group_0_{'ab' * 18}" for name in ("CPU", "GPU"))
    rooms = Rooms([room("a", {cpu: 0}, {cpu: 1, gpu: 1})])
    explainer = Explainer(rooms, lambda _: [Held("actor loader", {cpu: 1})])
    assert explainer.explain(Request((part(**{cpu: 1, gpu: 1}),))).reason == (
        "bundle 0 of its placement group on a has 0 of 1 CPU free (actor loader holds 1 CPU); "
        "its GPU is free"
    )


def test_a_fraction_that_is_queued_on_shared_devices_is_not_moved_to_an_empty_node():
    rooms = Rooms([room("a", {"GPU": 1.6}, devices={"GPU": (0.4,) * 4}), room("b")])
    loads = Loads({"a": Load(demands=[Demand(shape({"GPU": 0.6}), ready=1)])})
    assert Queues(rooms, loads, {}).of_task(part(GPU=0.6)).reason == (
        "it is queued on a, which has 0.4 free on each GPU; "
        "Ray does not move it, although b has 4 GPU free"
    )


def test_room_on_a_draining_node_does_not_count():
    request, draining = Request((part(GPU=1),)), room("b", draining=True)
    assert explain(request, draining) == ("draining", "only b could take it, and is draining")
    assert explain(request, room("a", NO_GPU), draining)[0] == "draining"


@pytest.mark.parametrize("is_actor", [True, False])
def test_only_an_actor_keeps_its_cpus_while_it_waits_for_its_work(is_actor):
    creator = Creator("id", "it", "a", shape({"CPU": 4}), is_actor)
    assert bool(deadlocked({creator: [Request((part(CPU=1),))]}, Rooms([room("a")]))) is is_actor


def test_work_that_is_pinned_to_a_draining_node_is_in_no_deadlock():
    creator, rooms = Creator("id", "it", "a", shape({"GPU": 1})), [room("b", draining=True)]
    pinned = Request((part(GPU=1),), node_id="b")
    assert not deadlocked({creator: [pinned]}, Rooms([room("a"), *rooms]))


def blocked(request, held, on, *others):
    waiter = Waiting(Type.ACTOR, "id", "waiter", [{}], asked=request)
    return bool(WaitingWork([waiter], Rooms([on, *others])).blocked_by(held, on, {}))


def test_a_holder_does_not_block_a_group_that_waits_only_for_another_pool():
    red, blue, _ = pools(NO_GPU, NO_GPU)
    spare = room("spare", labels={"pool": "red"})
    request = group(Strategy.PACK, part({"pool": "red"}, GPU=1), part({"pool": "blue"}, GPU=1))
    assert not blocked(request, {"GPU": 4}, red, blue, spare)
    assert blocked(request, {"GPU": 4}, blue, red, spare)
    assert blocked(request, {"GPU": 4}, red, blue)


def test_a_holder_blocks_only_work_that_could_use_its_node():
    full = room("a", {"GPU": 0}, labels={"pool": "red"})
    assert blocked(Request((part({"pool": "red"}, GPU=1),)), {"GPU": 4}, full)
    assert not blocked(Request((part({"pool": "blue"}, GPU=1),)), {"GPU": 4}, full)
    assert not blocked(Request((part(GPU=1),), node_id="b"), {"GPU": 4}, full)
    assert not blocked(Request((part(GPU=1),)), {"GPU": 4}, room("a", {"GPU": 0}, draining=True))
    assert not blocked(group(Strategy.STRICT_PACK, *[part(GPU=3)] * 2), {"GPU": 4}, full)


def test_a_holder_of_a_fraction_blocks_only_what_its_device_could_then_take():
    shared = room("a", {"GPU": 1.2}, devices={"GPU": (0.3, 0.3, 0.3, 0.3)})
    assert blocked(Request((part(GPU=0.6),)), {"GPU": 0.6}, shared)
    assert not blocked(Request((part(GPU=0.6),)), {"GPU": 0.1}, shared)


def test_the_work_on_2000_nodes_grows_with_the_sets_of_alike_nodes_and_not_with_the_requests():
    rooms = Rooms(room(f"n{n}", {"GPU": n % 2}) for n in range(2000))
    explainer = Explainer(rooms)
    found = [explainer.explain(Request((part(GPU=2, CPU=n / 100),))) for n in range(1, 300)]
    assert {each.cause for each in found} == {"fragmented"}
    assert [x.count for x in found[0].verdicts] == [1000, 1000]
    assert rooms.effort < 6 * len(rooms)


def test_past_the_limit_on_effort_the_cause_is_unknown_and_never_a_guess():
    total = {"GPU": 1, "memory": 10**6}
    explainer = Explainer(Rooms(room(f"n{n}", {"memory": n}, total) for n in range(2000)))
    found = [explainer.explain(Request((part(GPU=1, memory=5000 + n),))) for n in range(100)]
    assert (found[0].cause, found[-1].cause) == ("starved", "unknown")


def test_a_group_with_a_bundle_for_each_of_2000_nodes_is_not_tried_on_every_node():
    nodes = [room(f"n{n}", total={"GPU": 1, f"node:{n}": 1}) for n in range(2000)]
    request = group(Strategy.PACK, *(part(GPU=1, **{f"node:{n}": 1}) for n in range(2000)))
    assert explain(request, *nodes)[0] == "unknown"


AMOUNTS = st.fixed_dictionaries(
    {},
    optional={
        "GPU": st.sampled_from([0.6, 1, 4]),
        "CPU": st.sampled_from([1, 4]),
        "memory": st.just(2**30),
        "node:a": st.just(1),
        "node:b": st.just(1),
        "accelerator_type:T4": st.just(1),
    },
)
POOLS = st.sampled_from([{}, {"pool": "red"}, {"pool": "blue"}])


@st.composite
def any_room(draw):
    total = draw(AMOUNTS) | ({"GPU": 4, "CPU": 4} if draw(st.booleans()) else {})
    free = {name: x * draw(st.sampled_from([0, 0.5, 1, 1])) for name, x in total.items()}
    free |= draw(st.sampled_from([{}, {REPLICA_LIMIT: 0}]))
    devices = {"GPU": (0.5,) * 4} if free.get("GPU") == 2 else {}
    return total, free, draw(POOLS), devices, draw(st.sampled_from([False, False, True]))


@given(
    st.lists(any_room(), max_size=3),
    st.lists(st.tuples(AMOUNTS, POOLS, st.booleans()), min_size=1, max_size=3),
    st.sampled_from([None, *Strategy]),
    st.sampled_from([None, None, "pool"]),
)
def test_any_request_that_does_not_fit_gets_a_cause_and_one_verdict_for_each_node(
    nodes, asked, strategy, same_label
):
    rooms = Rooms(Room(str(n), *each, name=str(n)) for n, each in enumerate(nodes))
    parts = [part(pool, **x, **{REPLICA_LIMIT: float(limited)}) for x, pool, limited in asked]
    request = group(strategy, *parts, same_label=same_label) if strategy else Request((parts[0],))
    found = Explainer(rooms).explain(request)
    assert (found is None) == fits_on(request, rooms)
    if found:
        assert found.cause is not WaitCause.UNKNOWN
        assert sum(each.count for each in found.verdicts) == len(rooms)
