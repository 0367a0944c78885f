groups:
  - name: ray-lease-reaper
    rules:
      - alert: RayLeaseLeak
        expr: sum by (namespace, ray_io_cluster) (lease_reaper_findings{outcome=~"would-reap|held|failed"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A leak in {{ $labels.namespace }}/{{ $labels.ray_io_cluster }} has not been reaped."
          runbook: docs/runbook.md#rayleaseleak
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
          summary: "Kills in {{ $labels.namespace }}/{{ $labels.ray_io_cluster }} are held until the breaker is reset."
          runbook: docs/runbook.md#rayleasebreakeropen
      - alert: RayClusterNotInspected
        # Where the operator has no way in, sidecars that all see their nodes are enough.
        expr: >-
          max by (namespace, ray_io_cluster) (lease_reaper_inspected) == 0
          unless min by (namespace, ray_io_cluster) (lease_reaper_sidecar_inspecting) == 1
          or min by (namespace, ray_io_cluster) (lease_reaper_sidecar_inspecting) == 0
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
      - alert: RayGpuStarved
        expr: sum by (namespace, ray_io_cluster) (lease_reaper_findings{kind="starved-gpu"}) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "A GPU in {{ $labels.namespace }}/{{ $labels.ray_io_cluster }} is free, but other work has taken its node's CPUs."
          runbook: docs/runbook.md#raygpustarved
