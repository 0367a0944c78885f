"""Runs many seeds on every core, for `make simulate`. A failing seed can be repeated alone."""

import argparse
import logging
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.run import simulate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    options = parser.parse_args()
    logging.getLogger("lease_reaper").propagate = False

    seeds, results = range(options.first, options.first + options.seeds), []
    with ProcessPoolExecutor() as pool:
        for seed, result in zip(seeds, pool.map(simulate, seeds), strict=True):
            results.append(result)
            if result.violations:
                print(f"seed {seed}, {result.violations[0]}", flush=True)
    leaks, kills, replicas, chances = (
        sum(getattr(result, count) for result in results)
        for count in ("leaks", "kills", "replicas", "chances_to_hide")
    )
    failed = sum(bool(result.violations) for result in results)
    print(f"{leaks} leaks, {kills} kills, {replicas} replicas, {chances} overdue leaks reported")
    print(f"{len(results) - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
