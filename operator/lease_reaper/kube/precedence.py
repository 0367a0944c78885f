"""Decides which annotations apply to a RayCluster, when several objects have some.

An annotation that stops kills always wins. That is a pause on any object, an invalid annotation, or
the mode `audit` or `off` that a person has set on an owned RayCluster.

Otherwise the nearest mode applies. First comes the cluster's RayService or RayJob, or the cluster
itself if it has no owner. Then come its RayCronJob, its Namespace, and the Helm value.

An exemption from the advice `idle-gpu` counts on any object, and the latest expiry applies.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lease_reaper.kube.annotations import PREFIX, Annotations, read_annotations
from lease_reaper.model.policy import Mode

HELM, DRY_RUN = "the Helm value mode", "the Helm value dryRun"
_STRICTEST_FIRST = (Mode.OFF, Mode.AUDIT, Mode.ENFORCE)
# These annotations concern a single cluster, so they are read only from the main object.
_PER_CLUSTER = ("reset_breaker", "token_secret", "tls_secret")


class Annotated(NamedTuple):
    """An object's name in kubectl's TYPE/NAME form, and its `leasereaper.dev/*` annotations."""

    name: str
    annotations: Mapping[str, str]


@dataclass(frozen=True)
class Decision:
    """The annotations that apply to a cluster, and the objects on which to change them."""

    annotations: Annotations
    mode_source: str
    # The object that people should annotate: the cluster's owner, or else the cluster itself.
    main: str
    paused_by: str | None = None
    # True if `mode_source` overrides the usual order, so `enforce` on `main` would have no effect.
    is_stopped: bool = False
    # A warning for each annotation that has no effect where it is, or as it is written.
    ignored: tuple[str, ...] = ()


def decide(
    main: Annotated, above: Sequence[Annotated], owned: Annotated | None, default: Mode
) -> Decision:
    """Combine the annotations of a cluster's objects.

    `main` is the cluster's owner, or else the cluster itself. `above` lists the ancestors, with the
    nearest first. If the cluster has an owner, `owned` has the annotations that people have put on
    the cluster itself.
    """
    ranked = {each.name: read_annotations(each.annotations) for each in (main, *above)}
    stops = {owned.name: read_annotations(owned.annotations)} if owned else {}
    everything = ranked | stops

    source = next((name for name, each in ranked.items() if each.mode), HELM)
    mode, is_stopped = ranked[source].mode if source in ranked else None, False
    for name, each in everything.items():
        if (
            each.mode
            and (each.faults or name in stops)
            and _is_stricter(each.mode, mode or default)
        ):
            mode, source, is_stopped = each.mode, name, True

    paused_by = max(everything, key=lambda name: everything[name].paused_until)
    paused_until = everything[paused_by].paused_until
    faults = tuple(f"{fault} (on {name})" for name, x in everything.items() for fault in x.faults)
    annotations = replace(
        ranked[main.name],
        mode=mode,
        paused_until=paused_until,
        faults=faults,
        idle_exempt_until=max(each.idle_exempt_until for each in everything.values()),
    )
    return Decision(
        annotations,
        source,
        main.name,
        paused_by if paused_until else None,
        is_stopped,
        tuple(_ignored(main.name, everything, stops, mode or default)),
    )


def _is_stricter(mode: Mode, than: Mode) -> bool:
    return _STRICTEST_FIRST.index(mode) < _STRICTEST_FIRST.index(than)


def _ignored(
    main: str, everything: Mapping[str, Annotations], stops: Mapping[str, Annotations], mode: Mode
) -> Iterator[str]:
    for name, each in everything.items():
        if each.exemption_fault:
            yield f"The exemption from idle-gpu on {name} is ignored: {each.exemption_fault}."
        keys = [field.replace("_", "-") for field in _PER_CLUSTER if getattr(each, field)]
        if name in stops and each.mode and _is_stricter(mode, each.mode):
            keys.append(f"mode={each.mode}")
        if name != main:
            yield from (f"{PREFIX}{key} on {name} is ignored. Put it on {main}." for key in keys)
