"""Works out what holds for one RayCluster, where several objects carry annotations.

A stop always wins: a pause anywhere, an annotation that cannot be read, or `audit` or `off` that a
person has put on an owned RayCluster. Otherwise the nearest mode counts: the owner's or an unowned
cluster's, then a RayCronJob's, then the Namespace's, then Helm's.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lease_reaper.kube.annotations import PREFIX, Annotations, read_annotations
from lease_reaper.model.policy import Mode

HELM, DRY_RUN = "the Helm value mode", "the Helm value dryRun"
_STRICTEST_FIRST = (Mode.OFF, Mode.AUDIT, Mode.ENFORCE)
# These are about one cluster, and are read from one object.
_PER_CLUSTER = ("reset_breaker", "token_secret", "tls_secret")


class Annotated(NamedTuple):
    """An object, named as kubectl takes it, and its `leasereaper.dev/*` annotations."""

    name: str
    annotations: Mapping[str, str]


@dataclass(frozen=True)
class Decision:
    """The annotations that count, and the objects that a person would change them on."""

    annotations: Annotations
    mode_source: str
    # The owner, or else the cluster.
    main: str
    paused_by: str | None = None
    # Whether the mode is a stop, which `enforce` on the main object does not lift.
    is_stopped: bool = False
    # A sentence for each annotation that has no effect where it is.
    ignored: tuple[str, ...] = ()


def decide(
    main: Annotated, above: Sequence[Annotated], owned: Annotated | None, default: Mode
) -> Decision:
    """`above` is nearest first. `owned` has what people have put on a cluster that `main` owns."""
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
    return Decision(
        replace(ranked[main.name], mode=mode, paused_until=paused_until, faults=faults),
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
        keys = [field.replace("_", "-") for field in _PER_CLUSTER if getattr(each, field)]
        if name in stops and each.mode and _is_stricter(mode, each.mode):
            keys.append(f"mode={each.mode}")
        if name != main:
            yield from (f"{PREFIX}{key} on {name} is ignored. Put it on {main}." for key in keys)
