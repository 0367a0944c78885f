"""Compares the fit function with Ray's scheduler, on seeded random requests.

What the function says fits must start. What it says does not fit must be seen waiting.
"""

import itertools
import random
from collections import Counter

import pytest

from lease_reaper.model.fit import Obstacle, Part, Request, Strategy, fits_on, misfit, obstacle
from lease_reaper.model.labels import any_of, parse_selector
from lease_reaper.model.resources import REPLICA_LIMIT
from lease_reaper.model.rooms import Room, Rooms
from tests.real_ray.pools import pools
from tests.support.seeds import seeds
from tests.support.waiting import until

GIB = 2**30
REQUESTS_PER_SEED = 15
SELECTORS = [
    *({"pool": value} for value in ("red", "green", "!red", "in(red,blue)", "!in(red,blue)")),
    {"pool": "in(green, blue)"},
    {"zone": "a", "pool": "!blue"},
    {"zone": "b", "pool": "red"},
]


@pytest.fixture(scope="module")
def cluster():
    with pools() as found:
        t4, h100 = {"accelerator_type:T4": 1}, {"accelerator_type:H100": 1}
        found.add("a", {"pool": "red", "zone": "a"}, f"--memory={4 * GIB}", **t4)
        found.add(
            "b", {"pool": "blue", "zone": "b"}, f"--memory={8 * GIB}", gpus=2, licence=2, **h100
        )
        found.add("c", {"zone": "a"}, f"--memory={2 * GIB}", cpus=2, gpus=2, licence=1, **t4)
        found.connect()
        yield found


class Trial:
    """Makes random requests one after another. Those that start stay, and fill the cluster."""

    def __init__(self, cluster, seed):
        self.cluster, self.run = cluster, cluster.driver.run
        self.random, self.seed = random.Random(seed), seed
        self.groups = {}
        self.tally = Counter()

    def settled_rooms(self):
        """The rooms, once no request is queued, and the dumps, the raylets and the GCS agree."""

        async def read(client):
            rooms, loads = [], await client.loads()
            for node in await client.nodes():
                load, dump = await client.load(node), await client.dump(node)
                views = (
                    load.available,
                    dump.free,
                    loads[node.id].available if node.id in loads else {},
                )
                free = {
                    frozenset(
                        (x, round(n, 4))
                        for x, n in each.items()
                        if n and "object" not in x and REPLICA_LIMIT not in x
                    )
                    for each in views
                }
                if dump.queued or load.demands or len(free) > 1:
                    return None
                rooms.append(Room.of(node, dump, load))
            return rooms

        return until(lambda: self.cluster.read(read), "the cluster to settle")

    def sometimes(self, share):
        return self.random.random() < share

    def amounts(self, extras):
        pick = self.random.choice
        amounts = {"GPU": pick([0, 0.3, 0.5, 0.6, 0.6, 1, 1, 2, 3]), "CPU": pick([0.5, 0.5, 1, 3])}
        if self.sometimes(0.2):
            amounts["memory"] = pick([1, 3, 5]) * GIB
        if self.sometimes(0.4):
            amounts |= pick(extras)
        return {name: x for name, x in amounts.items() if x}

    def extras(self):
        address = self.random.choice([*self.cluster.ips.values(), "10.9.8.7"])
        model = self.random.choice(["T4", "H100", "A100"])
        return [{"licence": 1}, {f"node:{address}": 0.001}, {f"accelerator_type:{model}": 0.001}]

    def selector(self):
        return self.random.choice(SELECTORS) if self.sometimes(0.3) else {}

    def try_group(self, name, rooms):
        # Most groups have no constraints, so that their strategy decides.
        is_plain = self.sometimes(0.6)
        extras = [{} if is_plain else self.random.choice(self.extras())]
        bundles = [self.amounts(extras) for _ in range(self.random.randint(1, 4))]
        selectors = [{} if is_plain else self.selector() for _ in bundles]
        strategy = self.random.choice(list(Strategy))
        parts = [
            Part.of(x, any_of(parse_selector(y))) for x, y in zip(bundles, selectors, strict=True)
        ]
        # Ray breaks a tie between two nodes, or between two bundles, in no fixed order.
        answers = {
            fits_on(Request(tuple(x), strategy), Rooms(y))
            for x in itertools.permutations(parts)
            for y in itertools.permutations(rooms)
        }
        if len(answers) > 1:
            return "a tie"
        [fits] = answers
        # When a node's devices refuse a bundle, the GCS tries again. Its view of the other nodes
        # may then still show the failed attempt, so it may choose another node, or the same one.
        request = Request(tuple(parts), strategy)
        refused_by = None if fits else misfit(request, Rooms(rooms)).refused_by
        if refused_by and len(parts) > 1 and strategy is not Strategy.STRICT_PACK:
            return "a race"
        print(name, fits, strategy, bundles, selectors, rooms)
        self.run(f"group({name!r}, {bundles}, '{strategy}', bundle_label_selector={selectors})")

        def outcome():
            row = self.run(f"ray.util.placement_group_table(groups[{name!r}])")
            stats = row["stats"]
            waits = stats["scheduling_state"] == "INFEASIBLE" or stats["scheduling_attempt"] > 4
            return "starts" if row["state"] == "CREATED" else waits and not fits and "waits"

        found = until(outcome, f"{name} to {'start' if fits else 'wait'}", timeout=60)
        assert found == ("starts" if fits else "waits")
        if fits and self.sometimes(0.5):
            self.groups[name] = bundles
        else:
            self.run(f"ray.util.remove_placement_group(groups.pop({name!r}))")
        return found

    def try_actor(self, name, rooms):
        amounts = self.amounts([*self.extras(), {f"{REPLICA_LIMIT}app:model": 1}])
        selectors, strategy, node_id, named = [self.selector()], None, None, None
        if self.groups and self.sometimes(0.4):
            group = self.random.choice(sorted(self.groups))
            index = self.random.randrange(len(self.groups[group]))
            bundle = self.groups[group][index]
            amounts = {
                x: bundle[x] if bundle[x] % 2 else bundle[x] / 2
                for x in ("GPU", "CPU")
                if x in bundle
            }
            group_id = self.run(f"groups[{group!r}].id.hex()")
            named = {
                f"{x}_group_{at}{group_id}": n
                for x, n in amounts.items()
                for at in ("", f"{index}_")
            }
            selectors, strategy = [{}], f"Inside(groups[{group!r}], {index})"
        elif self.sometimes(0.3):
            room, soft = (
                self.random.choice([x for x in rooms if "GPU" in x.total]),
                self.sometimes(0.5),
            )
            is_possible = not obstacle(Part.of(amounts), room.emptied())
            # Ray fails a request whose hard affinity can never be met, and drops a soft one.
            selectors, strategy = [{}], f"On({room.id!r}, soft={soft or not is_possible})"
            node_id = room.id if is_possible else None
        elif selectors[0] and self.sometimes(0.5):
            selectors.append(self.random.choice(SELECTORS))
        part = Part.of(named or amounts, any_of(*map(parse_selector, selectors)))
        fits = fits_on(Request((part,), node_id=node_id), Rooms(rooms))
        # Ray may queue it on a node that has enough in total, and then does not move it.
        may_stick = not node_id and any(obstacle(part, x) is Obstacle.DEVICES for x in rooms)

        rest = dict(amounts)
        options = {"num_gpus": rest.pop("GPU", 0), "num_cpus": rest.pop("CPU"), "resources": rest}
        options |= {"memory": rest.pop("memory", None), "label_selector": selectors[0]}
        options["fallback_strategy"] = [{"label_selector": x} for x in selectors[1:]] or None
        print(name, fits, options, strategy, rooms)
        self.run(f"actor({name!r}, scheduling_strategy={strategy}, **{options})")

        async def queued_on(client):
            dumps = [await client.dump(node) for node in await client.nodes()]
            return next((x.node_id for x in dumps if x.queued > x.starting), None)

        def outcome():
            if self.run(f"pid_of({name!r}, 0.2)"):
                return "starts"
            where = (may_stick or not fits) and self.cluster.read(queued_on)
            is_stuck = any(x.id == where and obstacle(part, x) is Obstacle.DEVICES for x in rooms)
            return where and ("waits" if not fits else is_stuck and "is not moved")

        found = until(outcome, f"{name} to {'start' if fits else 'wait'}", timeout=60)
        assert found in (("starts", "is not moved") if fits else ("waits",))
        if found != "starts":
            self.run(f"ray.kill(actors.pop({name!r}))")
        return found

    def go(self):
        for number in range(REQUESTS_PER_SEED):
            attempt = self.try_group if self.sometimes(0.6) else self.try_actor
            self.tally[
                attempt.__name__, attempt(f"{self.seed}-{number}", self.settled_rooms())
            ] += 1
        print("Outcomes:", dict(self.tally))


@pytest.mark.parametrize("seed", seeds(1, 12))
def test_what_fits_starts_and_what_does_not_fit_waits(cluster, seed):
    cluster.clear()
    trial = Trial(cluster, seed)
    trial.go()
    assert {"starts", "waits"} <= {outcome for _, outcome in trial.tally}
