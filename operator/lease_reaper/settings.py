"""Every setting, read from `LEASE_REAPER_*` variables and overridden by flags."""

import difflib
import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from lease_reaper.core.errors import UsageError
from lease_reaper.core.grace import Graces
from lease_reaper.core.policy import Mode, Policy
from lease_reaper.engine.tuning import Tuning

PREFIX = "LEASE_REAPER_"

# Kubernetes sets these in every pod for a Service called `lease-reaper` or `lease-reaper-*`.
_SERVICE_LINK = re.compile(r"(.+_)?(SERVICE_HOST|SERVICE_PORT(_.+)?|PORT(_\d+_[A-Z_]+)?)")


def _split(value: object) -> object:
    return tuple(value.replace(",", " ").split()) if isinstance(value, str) else value


def _check_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#]+/?", url):
        raise ValueError("the form is http://HOST:PORT")
    return url


Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Words = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]


class Settings(BaseSettings):
    """docs/configuration.md describes each field."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    address: str | None = None
    dashboard_address: str | None = None
    listen: str | None = None
    output: str = "table"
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
    graceful_shutdown_seconds: Seconds = Graces.graceful_shutdown
    ghost_lease_grace_seconds: Seconds = Graces.ghost_lease
    process_grace_seconds: Seconds = Graces.process
    idle_placement_group_seconds: Seconds = Graces.idle_placement_group

    reaps_per_minute: int = Field(default=Tuning.reaps_per_minute, ge=1)
    breaker_threshold: int = Field(default=Tuning.breaker_threshold, ge=1)
    sweep_interval_seconds: Seconds = Tuning.sweep_interval
    call_timeout_seconds: Seconds = 5
    scan_timeout_seconds: Seconds = 900

    watch_namespaces: Words = ()
    read_secrets: bool = True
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

    @classmethod
    def load(cls, **flags: Any) -> "Settings":
        """Read the environment. A flag that is None was not given."""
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
        if (wanted := self.output.strip().lower()) in known:
            return wanted
        raise UsageError(f"--output {self.output!r} is not one of: {', '.join(known)}.")

    def policy(self, mode: Mode | None = None) -> Policy:
        """The policy for a cluster in `mode`, or in the default mode."""
        mode = mode or self.mode
        return Policy(
            mode=Mode.AUDIT if self.dry_run and mode is Mode.ENFORCE else mode,
            reap_unresponsive_workers=self.reap_unresponsive_workers,
            reap_orphan_children=self.reap_orphan_children,
        )

    def tuning(self) -> Tuning:
        return Tuning(
            graces=Graces(
                exposed=self.exposed_grace_seconds,
                stale_lease=self.stale_lease_grace_seconds,
                zombie_actor=self.zombie_actor_grace_seconds,
                unresponsive_worker=self.unresponsive_worker_grace_seconds,
                graceful_shutdown=self.graceful_shutdown_seconds,
                ghost_lease=self.ghost_lease_grace_seconds,
                process=self.process_grace_seconds,
                idle_placement_group=self.idle_placement_group_seconds,
            ),
            reaps_per_minute=self.reaps_per_minute,
            breaker_threshold=self.breaker_threshold,
            sweep_interval=self.sweep_interval_seconds,
        )
