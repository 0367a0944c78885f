"""Prints the Grafana dashboard. `make generate` writes it into the chart."""

import json

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as shapes
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from lease_reaper.account.states import GpuState
from lease_reaper.kinds.registry import KINDS

SOURCE = shapes.DataSourceRef(type_val="prometheus", uid="${datasource}")
CLUSTER = "namespace, ray_io_cluster"
NAME = "{{namespace}}/{{ray_io_cluster}}"
GPU = 'resource="GPU"'
# This metric is summed by team, and has no label for a namespace or a cluster.
GPU_SECONDS = "gpu_seconds_total"
LEAKS = f'kind=~"{"|".join(kind.name for kind in KINDS if not kind.is_advice)}"'


def select(metric: str, *filters: str) -> str:
    where = (
        () if metric == GPU_SECONDS else ('namespace=~"$namespace"', 'ray_io_cluster=~"$cluster"')
    )
    chosen = (*where, *filters)
    return f"lease_reaper_{metric}{{{', '.join(chosen)}}}"


def gauge(metric: str, *filters: str, by: str = "", peak: bool = False) -> str:
    """Build the query for a gauge, summed by the labels in `by`.

    Sidecars are added up. Operator replicas are not, because two may be scraped around a change of
    leader.

    A graph takes one sample per step, which over a week is many minutes. With `peak`, the query
    gives the highest value within each step.
    """
    series, replicas = select(metric, *filters), "on (job, instance) lease_reaper_leader"
    if peak:
        series = f"max_over_time({series}[$__interval])"
        replicas = "on (job, instance) max_over_time(lease_reaper_leader[$__interval])"
    once = f"max without (instance, pod) ({series} and {replicas})"
    return f"sum by ({by}) ({once} or ({series} unless {replicas}))"


def rise(
    metric: str, *filters: str, by: str = "", over: str = "$__range", join: str = "sum"
) -> str:
    """Build the query for how far a counter rose.

    `increase()` would show one GPU as 1.08, and miss a reap made before the first scrape. So it is
    used only for a counter that was reset.
    """
    series = select(metric, *filters)
    last = f"max_over_time({series}[{over}])"
    first = f"(last_over_time({series}[15m] offset {over}) or {last} * 0)"
    exact = f"({last} - {first} >= 0 unless resets({series}[{over}]) > 0)"
    return f"{join} by ({by}) ({exact} or increase({series}[{over}]))"


def if_all_seen(count: str) -> str:
    """Wrap a count of problems, so that it shows 0 only if every cluster is inspected.

    While some cluster is not inspected, 0 would be a guess, and is left out.
    """
    off = select("mode", 'mode="off"')
    unseen = f"{gauge('inspected', by=CLUSTER)} == 0 or {off} == 1"
    return f"{count} > 0 or ({count} unless on () ({unseen}))"


def query(expr: str, ref: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).ref_id(ref).expr(expr)


def figure(
    title: str, about: str, expr: str, unit: str = "none", alarm: bool = False
) -> stat.Panel:
    # Grafana uses the first colour for a missing value, so that colour is never green.
    steps = [model.Threshold(color="orange" if alarm else "text")]
    if alarm:
        steps += [
            model.Threshold(value=0, color="green"),
            model.Threshold(value=0.0001, color="red"),
        ]
    return (
        stat.Panel()
        .title(title)
        .description(about)
        .datasource(SOURCE)
        .span(4)
        .height(4)
        .unit(unit)
        .no_value("unknown" if alarm else "-")
        .graph_mode(shapes.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .with_target(query(expr).instant())
    )


def graph(title: str, about: str, expr: str, legend: str, span: int = 12) -> timeseries.Panel:
    bars = "offset $__interval" in expr
    return (
        timeseries.Panel()
        .title(title)
        .description(about)
        .datasource(SOURCE)
        .span(span)
        .height(8)
        .min(0)
        .interval("1m")
        .draw_style(shapes.GraphDrawStyle.BARS if bars else shapes.GraphDrawStyle.LINE)
        .line_interpolation(shapes.LineInterpolation.STEP_AFTER)
        .fill_opacity(80 if bars else 15)
        .legend(common.VizLegendOptions().show_legend(True))
        .with_target(query(expr).range().legend_format(legend))
    )


def listing(title: str, about: str, columns: dict[str, str], span: int = 12) -> table.Panel:
    panel = table.Panel().title(title).description(about).datasource(SOURCE).span(span).height(8)
    names = {"namespace": "Namespace", "ray_io_cluster": "Cluster", "team": "Team"}
    for ref, (heading, expr) in zip("ABCDEFGH", columns.items(), strict=False):
        panel.with_target(query(expr, ref).instant().format(PromQueryFormat.TABLE))
        names[f"Value #{ref}" if len(columns) > 1 else "Value"] = heading
    options = {"excludeByName": {"Time": True}, "renameByName": names}
    for step in (("merge", {}), ("organize", options)):
        panel.with_transformation(model.DataTransformerConfig(id_val=step[0], options=step[1]))
    return panel


def headline() -> list[stat.Panel]:
    hours = f"{rise('leaked_resource_seconds_total', GPU)} / 3600"
    waited, reaps = (rise(f"time_to_reclaim_seconds_{part}") for part in ("sum", "count"))
    panels = [
        figure(
            "GPUs leaked now",
            "GPUs that proven leaks hold. It shows 0 only if every cluster is inspected.",
            if_all_seen(gauge("leaked_resources", GPU)),
            alarm=True,
        ),
        figure(
            "Blocked by leaks",
            "Actors, tasks and placement groups that wait for what a proven leak holds.",
            if_all_seen(gauge("blocked_requests", LEAKS)),
            alarm=True,
        ),
        figure(
            "GPUs reclaimed",
            "In this time range. A GPU that passes through several stale requests counts once.",
            rise("reclaimed_resources_total", GPU),
        ),
        figure(
            "GPU-hours lost to leaks",
            "In this time range, from when each leak was first seen. Earlier loss is not known.",
            hours,
        ),
        figure(
            "Cost of those hours",
            "At the price typed above. It is what leaks cost, not what reaping saved.",
            f"{hours} * $price",
        ).decimals(2),
        figure(
            "Time to reclaim",
            "Mean time from finding a leak to killing it, including any time in audit mode.",
            f"{waited} / ({reaps} > 0)",
            unit="s",
        ),
        figure(
            "Nodes not inspected",
            "Nodes that the operator cannot check for leaks. A sidecar may still check them.",
            if_all_seen(gauge("nodes", 'state="uninspected"')),
            alarm=True,
        ),
        figure(
            "Clusters not inspected",
            "Clusters that are not fully checked for leaks. Their LeaseReports say why.",
            f"sum({gauge('inspected', by=CLUSTER)} == bool 0)",
            alarm=True,
        ),
    ]
    return [panel.span(3) for panel in panels]


def holders() -> list[timeseries.Panel | table.Panel]:
    def held(by: str, holder: str = ".+") -> str:
        return gauge("allocated_resources", GPU, f'holder=~"{holder}"', by=by)

    free = f'label_replace({gauge("free_resources", GPU)}, "holder", "free", "", "")'
    stacked = common.StackingConfig().mode(shapes.StackingMode.NORMAL)
    columns = {"Actors": "actor", "Tasks": "task", "Placement groups": "placement-group"}
    columns |= {"Leaks": "leak", "Unaccounted": "unaccounted"}
    return [
        graph(
            "GPUs by holder",
            "On the nodes that can be read. `lease-reaper gpus` names each holder.",
            f"{held('holder')} or {free}",
            "{{holder}}",
        ).stacking(stacked),
        graph(
            "Blocked work",
            "Requests that wait, by the kind of finding that is in their way.",
            f"{gauge('blocked_requests', by='kind', peak=True)} > 0",
            "{{kind}}",
        ),
        listing(
            "GPUs of each cluster",
            "As of now. Work inside a placement group counts as the group.",
            {heading: held(CLUSTER, holder) for heading, holder in columns.items()}
            | {"Free": gauge("free_resources", GPU, by=CLUSTER)},
            span=24,
        ),
    ]


def usage() -> list[timeseries.Panel | table.Panel]:
    def hours(*filters: str, by: str, over: str = "$__range") -> str:
        return f"{rise(GPU_SECONDS, *filters, by=by, over=over)} / 3600"

    whole_fleet = "For the whole fleet, whichever namespace and cluster are chosen above."
    by_state = {x.capitalize(): hours(f'state="{x}"', by="team") for x in GpuState}
    return [
        graph(
            "GPU-hours by state",
            f"Time in which no operator ran is not counted. {whole_fleet}",
            hours(by="state", over="$__interval"),
            "{{state}}",
        ).stacking(common.StackingConfig().mode(shapes.StackingMode.NORMAL)),
        listing(
            "GPU-hours by team",
            f"In this time range. `lease-reaper usage` also sums by user. {whole_fleet}",
            {"Total": hours(by="team"), **by_state},
        ),
    ]


def leaks() -> list[timeseries.Panel | table.Panel]:
    lost = rise("leaked_resource_seconds_total", GPU, by=CLUSTER)
    return [
        graph(
            "Leaked GPUs",
            "The most that proven leaks held within each step. GCS restarts are marked.",
            gauge("leaked_resources", GPU, by=CLUSTER, peak=True),
            NAME,
            span=8,
        ),
        graph(
            "GPU-seconds lost",
            "A leak that came and went between two scrapes shows here too.",
            f"{rise('leaked_resource_seconds_total', GPU, by=CLUSTER, over='$__interval')} > 0",
            NAME,
            span=8,
        ),
        graph(
            "Reaps",
            "Kills, by the kind of leak and by whether they freed its resources.",
            f"{rise('reaps_total', by='kind, result', over='$__interval')} > 0",
            "{{kind}} {{result}}",
            span=8,
        ),
        listing(
            "By cluster",
            "Leaked GPUs and the mode are as of now. The rest is for this time range.",
            {
                "Enforcing": gauge("mode", 'mode="enforce"', by=CLUSTER),
                "GPUs leaked": gauge("leaked_resources", GPU, by=CLUSTER),
                "GPUs reclaimed": rise("reclaimed_resources_total", GPU, by=CLUSTER),
                "GPU-hours lost": f"{lost} / 3600",
                "Reaps": rise("reaps_total", 'result="reaped"', by=CLUSTER),
                "GCS restarts": rise("gcs_restarts_total", by=CLUSTER, join="max"),
            },
            span=24,
        ),
    ]


def left_alone() -> list[table.Panel]:
    def findings(outcome: str) -> str:
        return gauge("findings", f'outcome="{outcome}"', by=f"{CLUSTER}, kind") + " > 0"

    held = gauge("held_findings", by=f"{CLUSTER}, kind, reason")
    return [
        listing("What audit mode would reap", _MORE, {"Leaks": findings("would-reap")}, span=8),
        listing("Leaks that are not killed, and why", _MORE, {"Leaks": held}, span=8),
        listing("Advice", _MORE, {"Findings": findings("advice")}, span=8),
    ]


_MORE = "As of now. `lease-reaper report` has the evidence."


def other_resources() -> list[timeseries.Panel | table.Panel]:
    other = 'resource!="GPU"'
    return [
        graph(
            "Other resources leaked",
            "CPUs and custom resources, each in its own unit.",
            f"{gauge('leaked_resources', other, by='resource')} > 0",
            "{{resource}}",
        ),
        listing(
            "Other resources reclaimed",
            "In this time range.",
            {"Reclaimed": f"{rise('reclaimed_resources_total', other, by='resource')} > 0"},
        ),
    ]


def health() -> list[stat.Panel | timeseries.Panel]:
    swept, sweeps = (rise(f"scan_duration_seconds_{part}") for part in ("sum", "count"))
    scanned = f"max by ({CLUSTER}) ({select('last_complete_scan_timestamp_seconds')})"
    inspected = gauge("inspected", by=CLUSTER)
    return [
        figure("Leaders", "Should be 1 for each install.", "sum(lease_reaper_leader)"),
        figure("Clusters", "Clusters that are being scanned.", f"count({inspected})"),
        figure(
            "Open breakers",
            "An open breaker stops all kills in its cluster.",
            gauge("breaker_open"),
            alarm=True,
        ),
        figure(
            "Sidecars not inspecting",
            "Sidecars that cannot see their raylet or Ray's processes.",
            f"sum({select('sidecar_inspecting')} == bool 0)",
            alarm=True,
        ).no_value("no sidecars"),
        figure(
            "Oldest complete scan",
            "The longest time since a running cluster last had all its nodes inspected.",
            f"time() - min({scanned} > 0 and {inspected})",
            unit="s",
        ),
        figure(
            "Scan time", "Mean time to scan one cluster.", f"{swept} / ({sweeps} > 0)", unit="s"
        ),
        graph(
            "Nodes",
            "An exposed node ran through a GCS failover, and may still grant a stale request.",
            gauge("nodes", by="state"),
            "{{state}}",
        ),
        graph(
            "Failed reads",
            "Some failed reads are normal while a head is being replaced.",
            f"{rise('scan_errors_total', by='reason', over='$__interval')} > 0",
            "{{reason}}",
        ),
    ]


def choice(name: str, label: str, among: str = "") -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(name.title())
        .datasource(SOURCE)
        .query(f"label_values(lease_reaper_breaker_open{{{among}}}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(text="All", value="$__all"))
    )


def build() -> model.Dashboard:
    restarts = rise("gcs_restarts_total", by=CLUSTER, over="$__interval", join="max")
    price = model.VariableOption(text="2", value="2")
    board = (
        dashboard.Dashboard("Ray lease reaper: reclaimed GPUs")
        .uid("ray-lease-reaper")
        .tags(["ray", "kuberay", "gpu"])
        .time("now-7d", "now")
        .refresh("1m")
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(choice("namespace", "namespace"))
        .with_variable(choice("cluster", "ray_io_cluster", 'namespace=~"$namespace"'))
        .with_variable(
            dashboard.TextBoxVariable("price")
            .label("Price of a GPU-hour")
            .default_value("2")
            .current(price)
        )
        .annotation(
            dashboard.AnnotationQuery()
            .name("GCS restarts")
            .datasource(SOURCE)
            .enable(True)
            .icon_color("orange")
            .expr(f"{restarts} > 0")
        )
    )
    rows = {
        None: headline(),
        "Where the GPUs are": holders(),
        "What the GPUs did": usage(),
        "Leaks and reaps": leaks(),
        "Findings that are not reaped": left_alone(),
        "CPUs and other resources": other_resources(),
        "The reaper's health": health(),
    }
    for title, panels in rows.items():
        if title:
            board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    return board.build()


def as_json() -> str:
    board = json.loads(JSONEncoder().encode(build()))
    for number, panel in enumerate(board["panels"], 1):
        panel["id"] = number
        # The builder's defaults include some that Grafana's schema does not have.
        panel.get("options", {}).pop("footer", None)
    for variable in board["templating"]["list"]:
        del variable["auto"], variable["auto_count"], variable["auto_min"]
    # The builder does not know the fields that a Prometheus annotation adds.
    board["annotations"]["list"][0] |= {"step": "1m", "titleFormat": f"GCS restart in {NAME}"}
    return json.dumps(board, indent=2, sort_keys=True)


if __name__ == "__main__":
    print(as_json())
