"""Tests of the annotations that exempt a cluster from the advice `idle-gpu`."""

from datetime import UTC, datetime

import pytest

from lease_reaper.kube.annotations import PREFIX
from lease_reaper.kube.precedence import Annotated, decide
from lease_reaper.model.policy import Mode

UNTIL = {"idle-exempt-until": "2027-01-31T09:00:00Z"}
REASON = {"idle-exempt-reason": "Warm standby"}
EXPIRY = datetime(2027, 1, 31, 9, tzinfo=UTC).timestamp()


def annotated(name, values):
    return Annotated(name, {PREFIX + key: value for key, value in values.items()})


def decision(job=None, namespace=None, cluster=None):
    main = annotated("rayjob/train", {"mode": "enforce", **(job or {})})
    above = [annotated("namespace/team", namespace or {})]
    return decide(main, above, annotated("raycluster/train", cluster or {}), Mode.AUDIT)


@pytest.mark.parametrize("place", ["job", "namespace", "cluster"])
def test_an_exemption_counts_on_any_object(place):
    decided = decision(**{place: UNTIL | REASON})
    assert (decided.annotations.idle_exempt_until, decided.ignored) == (EXPIRY, ())
    assert decided.annotations.mode is Mode.ENFORCE


@pytest.mark.parametrize(
    ("values", "fault"),
    [
        (UNTIL, "idle-exempt-reason is missing"),
        (UNTIL | {"idle-exempt-reason": " "}, "idle-exempt-reason is missing"),
        (REASON, "idle-exempt-until is missing"),
        (REASON | {"idle-exempt-until": "for ever"}, "is 'for ever', not like 2027-01-31T"),
        (REASON | {"idle-exempt-until": "2027-02-31T09:00:00Z"}, "not like 2027-01-31T"),
        (REASON | {"idle-exempt": "true"}, "idle-exempt is unknown; use"),
        (REASON | {"ilde-exempt-until": "2027-01-31T09:00:00Z"}, "ilde-exempt-until is unknown"),
    ],
)
def test_a_bad_exemption_is_reported_and_neither_exempts_nor_changes_the_mode(values, fault):
    decided = decision(namespace=values)
    annotations = decided.annotations
    assert (annotations.idle_exempt_until, annotations.faults) == (0, ())
    assert annotations.mode is Mode.ENFORCE
    [warning] = decided.ignored
    assert fault in warning
    assert "on namespace/team" in warning


@pytest.mark.parametrize("name", ["exempt", "pause-until"])
def test_an_unknown_annotation_that_may_be_meant_to_stop_kills_still_stops_them(name):
    assert decision(job={name: "2027-01-31T09:00:00Z"}).annotations.mode is Mode.AUDIT
