groups:
  - name: ray-lease-reaper
    rules:
      - alert: RayLeaseLeak
        expr: sum by (namespace, ray_io_cluster) (lease_reaper_findings{outcome=~"would-reap|held|failed"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            A leak in {{ $labels.namespace }}/{{ $labels.ray_io_cluster }} has not been reaped. To see why, run
            `lease-reaper report raycluster/{{ $labels.ray_io_cluster }} -n {{ $labels.namespace }}`.
          runbook: docs/runbook.md#rayleaseleak
      - alert: RayLeaseLeakBlocksWork
        # The value is the number of leaked GPUs, which is 0 if only other resources have leaked.
        # The kinds are those of leaks. The other kinds are only advice.
        expr: >-
          (
            sum by (namespace, ray_io_cluster) (lease_reaper_leaked_resources{resource="GPU"})
            or 0 * sum by (namespace, ray_io_cluster) (lease_reaper_blocked_requests)
          ) and sum by (namespace, ray_io_cluster) (
            lease_reaper_blocked_requests{kind=~"stale-lease|zombie-actor|unresponsive-worker|unreachable-actor|orphaned-task|leaked-bundle|unaccounted-resources|ghost-lease|lingering-worker|orphan-child"}
          ) > 0
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: >-
            Work in {{ $labels.namespace }}/{{ $labels.ray_io_cluster }} waits for
            {{ if eq $value 0.0 }}leaked resources other than GPUs{{ else }}leaked resources, with {{ printf "%.4g" $value }} GPU leaked in all{{ end }}.
            To check, run `lease-reaper scan raycluster/{{ $labels.ray_io_cluster }} -n {{ $labels.namespace }}`.
            Add --enforce to reap the leaks that it proves.
          runbook: docs/runbook.md#rayleaseleakblockswork
      - alert: RayLeaseReaped
        # The second case covers a reap before the first scrape, which `increase` would miss.
        expr: >-
          sum by (namespace, ray_io_cluster) (
            increase(lease_reaper_reaps_total{result="reaped"}[15m]) > 0
            or (lease_reaper_reaps_total{result="reaped"} > 0 unless lease_reaper_reaps_total offset 15m)
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "A leak in {{ $labels.namespace }}/{{ $labels.ray_io_cluster }} was reaped."
          runbook: docs/runbook.md#rayleasereaped
      - alert: RayLeaseReapFailed
        expr: >-
          sum by (namespace, ray_io_cluster) (
            increase(lease_reaper_reaps_total{result="failed"}[30m]) > 0
            or lease_reaper_findings{outcome="failed"} > 0
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "A kill in {{ $labels.namespace }}/{{ $labels.ray_io_cluster }} freed nothing."
          runbook: docs/runbook.md#rayleasereapfailed
      - alert: RayLeaseBreakerOpen
        expr: max by (namespace, ray_io_cluster) (lease_reaper_breaker_open) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Nothing in {{ $labels.namespace }}/{{ $labels.ray_io_cluster }} is reaped until its breaker is reset."
          runbook: docs/runbook.md#rayleasebreakeropen
      - alert: RayClusterNotInspected
        # This fires in three cases:
        # 1. The operator cannot inspect some nodes, and sidecars do not cover all of those.
        # 2. A sidecar reports that it cannot inspect its node.
        # 3. A sidecar answers neither the operator nor Prometheus.
        expr: >-
          max by (namespace, ray_io_cluster) (lease_reaper_inspected) == 0
          unless (
            sum by (namespace, ray_io_cluster) (lease_reaper_sidecar_inspecting) > 0
            unless sum by (namespace, ray_io_cluster) (lease_reaper_sidecar_inspecting)
              < max by (namespace, ray_io_cluster) (lease_reaper_nodes{state="uninspected"})
            unless max by (namespace, ray_io_cluster) (lease_reaper_uncovered_pods) > 0
          )
          or min by (namespace, ray_io_cluster) (lease_reaper_sidecar_inspecting) == 0
          or (
            max by (namespace, ray_io_cluster) (lease_reaper_sidecars{state="unconfirmed"}) > 0
            unless sum by (namespace, ray_io_cluster) (lease_reaper_sidecar_inspecting)
              >= sum by (namespace, ray_io_cluster) (lease_reaper_sidecars)
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Leaks in {{ $labels.namespace }}/{{ $labels.ray_io_cluster }} may go unseen."
          runbook: docs/runbook.md#rayclusternotinspected
      - alert: RayLeaseReaperDown
        expr: absent(lease_reaper_leader == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No replica of the lease reaper is leading.
          runbook: docs/runbook.md#rayleasereaperdown
      - alert: RayLeaseReaperNotScanning
        # A leader that cannot list the RayClusters does not export this count, so the alert also
        # fires when the count is absent.
        expr: max(lease_reaper_leader) == 1 unless max(lease_reaper_unscanned_clusters) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The lease reaper leads, but is not scanning every RayCluster.
          runbook: docs/runbook.md#rayleasereapernotscanning
      - alert: RayGpuStarved
        expr: sum by (namespace, ray_io_cluster) (lease_reaper_findings{kind="starved-gpu"}) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "A GPU in {{ $labels.namespace }}/{{ $labels.ray_io_cluster }} is free, but other work has taken its node's CPUs."
          runbook: docs/runbook.md#raygpustarved
      - alert: RayWorkBlocked
        # Every kind of advice counts, except `starved-gpu`, which has the alert above. The last two
        # kinds always block work, even where Ray does not say which.
        expr: >-
          sum by (namespace, ray_io_cluster, kind) (
            lease_reaper_blocked_requests{kind!~"starved-gpu|stale-lease|zombie-actor|unresponsive-worker|unreachable-actor|orphaned-task|leaked-bundle|unaccounted-resources|ghost-lease|lingering-worker|orphan-child"}
          ) > 0
          or sum by (namespace, ray_io_cluster, kind) (
            lease_reaper_findings{kind=~"pinned-arguments|unschedulable-request"}
          ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Work in {{ $labels.namespace }}/{{ $labels.ray_io_cluster }} is blocked, and the advice {{ $labels.kind }} says why.
            To read it, run `lease-reaper report raycluster/{{ $labels.ray_io_cluster }} -n {{ $labels.namespace }}`.
          runbook: docs/runbook.md#rayworkblocked
      - alert: RayGpuIdle
        # The advice itself is given only after 30 idle minutes.
        expr: sum by (namespace, ray_io_cluster) (lease_reaper_findings{kind="idle-gpu"}) > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: >-
            GPUs in {{ $labels.namespace }}/{{ $labels.ray_io_cluster }} are held but do no work.
            To see whose they are, run `lease-reaper report raycluster/{{ $labels.ray_io_cluster }} -n {{ $labels.namespace }}`.
          runbook: docs/runbook.md#raygpuidle
