"""Reads the settings from `LEASE_REAPER_*` environment variables. Flags override the variables.

An unknown variable with that prefix is an error, because it may be a misspelt setting that was
meant to prevent kills.
"""

import difflib
import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from lease_reaper.model.errors import UsageError
from lease_reaper.model.graces import Graces
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.model.tuning import Tuning

PREFIX = "LEASE_REAPER_"

# Kubernetes sets variables of this form in every pod of a namespace that has a Service called
# `lease-reaper` or `lease-reaper-*`. They have our prefix, but are not settings.
_SERVICE_LINK = re.compile(r"(.+_)?(SERVICE_HOST|SERVICE_PORT(_.+)?|PORT(_\d+_[A-Z_]+)?)")


def _split_words(value: object) -> object:
    return tuple(value.replace(",", " ").split()) if isinstance(value, str) else value


def _check_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#]+/?", url):
        raise ValueError("write it as http://HOST:PORT")
    return url


def _check_label_key(key: str) -> str:
    prefix = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
    if not re.fullmatch(rf"({prefix}(\.{prefix})*/)?[A-Za-z0-9]([-\w.]{{0,61}}[A-Za-z0-9])?", key):
        raise ValueError("give the key of a label, such as team or example.com/team")
    return key


def _check_cpu(text: str) -> str:
    if not re.fullmatch(r"(?=.*[1-9])(\d+m|\d*\.?\d{1,3}|\d+)", text):
        raise ValueError("give an amount of CPU above zero, such as 200m or 0.5")
    return text


def _check_memory(text: str) -> str:
    """Refuse an amount of memory that is malformed, or too small for the sidecar.

    With too little memory the sidecar would crash again and again, and keep Ray's pod unready.
    """
    units = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30}
    match = re.fullmatch(r"(\d*\.?\d+)([A-Za-z]*)", text)
    if not match or float(match[1]) * units.get(match[2], 0) < 96 << 20:
        raise ValueError("give an amount such as 192Mi or 1Gi. The sidecar needs at least 96Mi")
    return text


Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Words = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_words)]


class Settings(BaseSettings):
    """The settings of every command. docs/configuration.md describes each field."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    address: str | None = None
    dashboard_address: str | None = None
    listen: str | None = None
    output: str = "table"
    user_key: str = Tuning.user_key
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)
    ] = "info"

    mode: Annotated[Mode, BeforeValidator(Mode.parse)] = Mode.AUDIT
    dry_run: bool = False
    reap_unresponsive_workers: bool = False
    reap_orphan_children: bool = False

    exposed_grace_seconds: Seconds = Graces.exposed
    stale_lease_grace_seconds: Seconds = Graces.stale_lease
    zombie_actor_grace_seconds: Seconds = Graces.zombie_actor
    unresponsive_worker_grace_seconds: Seconds = Graces.unresponsive_worker
    orphaned_task_grace_seconds: Seconds = Graces.orphaned_task
    leaked_bundle_grace_seconds: Seconds = Graces.leaked_bundle
    unaccounted_grace_seconds: Seconds = Graces.unaccounted
    graceful_shutdown_seconds: Seconds = Graces.graceful_shutdown
    ghost_lease_grace_seconds: Seconds = Graces.ghost_lease
    process_grace_seconds: Seconds = Graces.process
    idle_placement_group_seconds: Seconds = Graces.idle_placement_group
    forgotten_actor_seconds: Seconds = Graces.forgotten_actor

    use_window_seconds: Seconds = Tuning.use_window
    idle_gpu_seconds: Seconds = Tuning.idle_gpu

    reaps_per_minute: int = Field(default=Tuning.reaps_per_minute, ge=1)
    breaker_threshold: int = Field(default=Tuning.breaker_threshold, ge=1)
    sweep_interval_seconds: Seconds = Tuning.scan_interval
    call_timeout_seconds: Seconds = 5
    scan_timeout_seconds: Seconds = 900

    watch_namespaces: Words = ()
    read_secrets: bool = True
    team_label: Annotated[str, AfterValidator(_check_label_key)] = "team"
    gpu_report_interval_seconds: float = Field(default=60, ge=1, le=3600)
    usage_interval_seconds: float = Field(default=300, ge=1, le=300)
    usage_retention_days: int = Field(default=92, ge=1, le=3660)
    leader_election: bool = False
    leader_election_name: str = "ray-lease-reaper"
    leader_election_namespace: str | None = None
    leader_election_lease_seconds: int = Field(default=15, ge=3)

    namespace: str = ""
    cluster: str = ""
    operator_url: Annotated[str, AfterValidator(_check_url)] | None = None
    ray_temp_dir: str | None = None
    look_interval_seconds: Seconds = 5
    device_patterns: Words = (
        *("/dev/nvidia[0-9]*", "/dev/nvidia-uvm"),
        *("/dev/kfd", "/dev/dri/renderD*"),
        *("/dev/accel*", "/dev/vfio/[0-9]*"),
    )

    image: str | None = None
    sidecar_cpu: Annotated[str, AfterValidator(_check_cpu)] = "200m"
    sidecar_memory: Annotated[str, AfterValidator(_check_memory)] = "192Mi"

    webhook_listen: str | None = None
    webhook_name: str = "ray-lease-reaper"
    webhook_certificates: str = "/run/webhook"
    webhook_makes_certificates: bool = True
    webhook_pull_secrets: Words = ()
    webhook_sidecar_settings: dict[str, Seconds] = {}
    webhook_ray_uid: int | None = Field(default=None, ge=0)
    webhook_worker_cap: int = Field(default=10_000, ge=0)
    webhook_dump_period_seconds: float = Field(default=0, ge=0, le=10)

    @classmethod
    def load(cls, **flags: Any) -> "Settings":
        """Build the settings from the environment and the flags. A flag that is None is ignored.

        A wrong value raises a UsageError that names the variable or the flag that it came from.
        """
        cls._refuse_unknown_variables()
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as invalid:
            error = invalid.errors()[0]
            cause = error["msg"].removeprefix("Value error, ")
            field = str(error["loc"][0])
            flag = f"--{field}".replace("_", "-")
            name = PREFIX + field.upper() if flags.get(field) is None else flag
            raise UsageError(f"{name}={error['input']!r} is not valid: {cause}.") from None

    @classmethod
    def _refuse_unknown_variables(cls) -> None:
        known = [field.upper() for field in cls.model_fields]
        for variable in sorted(os.environ):
            name = variable.upper().removeprefix(PREFIX)
            if name == variable.upper() or name in known or _SERVICE_LINK.fullmatch(name):
                continue
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {PREFIX}{close[0]}?" if close else "See docs/configuration.md."
            raise UsageError(f"{variable} is not a setting. {hint}")

    def output_format(self, *known: str) -> str:
        """Return the value of `--output`, which must be one of the `known` formats."""
        if (wanted := self.output.strip().lower()) in known:
            return wanted
        raise UsageError(f"--output {self.output!r} is not one of: {', '.join(known)}.")

    def policy(self, mode: Mode | None = None) -> Policy:
        """Return the policy for a cluster in `mode`, or in the default mode if `mode` is None.

        `dry_run` turns `enforce` into `audit`.
        """
        mode = mode or self.mode
        return Policy(
            mode=Mode.AUDIT if self.dry_run and mode is Mode.ENFORCE else mode,
            reap_unresponsive_workers=self.reap_unresponsive_workers,
            reap_orphan_children=self.reap_orphan_children,
        )

    def tuning(self) -> Tuning:
        """Return the grace periods and the limits on kills that a scanner runs with."""
        # Strong evidence can shorten a default grace period. A grace period that the user has set
        # is always waited out in full.
        is_set = "exposed_grace_seconds" in self.model_fields_set
        undelivered_reply = Graces.undelivered_reply
        if "stale_lease_grace_seconds" in self.model_fields_set:
            undelivered_reply = max(undelivered_reply, self.stale_lease_grace_seconds)
        return Tuning(
            graces=Graces(
                exposed=self.exposed_grace_seconds,
                raylet_confirms=self.exposed_grace_seconds if is_set else Graces.raylet_confirms,
                stale_lease=self.stale_lease_grace_seconds,
                undelivered_reply=undelivered_reply,
                zombie_actor=self.zombie_actor_grace_seconds,
                unresponsive_worker=self.unresponsive_worker_grace_seconds,
                orphaned_task=self.orphaned_task_grace_seconds,
                leaked_bundle=self.leaked_bundle_grace_seconds,
                unaccounted=self.unaccounted_grace_seconds,
                graceful_shutdown=self.graceful_shutdown_seconds,
                ghost_lease=self.ghost_lease_grace_seconds,
                process=self.process_grace_seconds,
                idle_placement_group=self.idle_placement_group_seconds,
                forgotten_actor=self.forgotten_actor_seconds,
            ),
            reaps_per_minute=self.reaps_per_minute,
            breaker_threshold=self.breaker_threshold,
            scan_interval=self.sweep_interval_seconds,
            user_key=self.user_key,
            use_window=self.use_window_seconds,
            idle_gpu=self.idle_gpu_seconds,
        )
