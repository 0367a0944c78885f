# Cases for `promtool test rules`. Each alert fires for the cluster `bad`, and not for `good`.
rule_files: [../../charts/ray-lease-reaper/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'lease_reaper_findings{namespace="n", ray_io_cluster="bad", outcome="would-reap"}', values: 1x30}
      - {series: 'lease_reaper_findings{namespace="n", ray_io_cluster="good", outcome="held"}', values: 1x5 0x25}
      - {series: 'lease_reaper_findings{namespace="n", ray_io_cluster="good", outcome="reaped"}', values: 1x30}
    alert_rule_test:
      - {alertname: RayLeaseLeak, eval_time: 14m}
      - alertname: RayLeaseLeak
        eval_time: 16m
        exp_alerts:
          - exp_labels: &warning {namespace: n, ray_io_cluster: bad, severity: warning}
            exp_annotations:
              summary: A leak in n/bad has not been reaped.
              runbook: docs/runbook.md#rayleaseleak

  - interval: 1m
    input_series:
      - {series: 'lease_reaper_reaps_total{namespace="n", ray_io_cluster="bad", result="failed"}', values: 0x5 1x60}
      - {series: 'lease_reaper_reaps_total{namespace="n", ray_io_cluster="good", result="reaped"}', values: 0+1x60}
      - {series: 'lease_reaper_reaps_total{namespace="n", ray_io_cluster="good", result="failed"}', values: 0x60}
    alert_rule_test:
      - alertname: RayLeaseReapFailed
        eval_time: 7m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: A kill in n/bad freed nothing.
              runbook: docs/runbook.md#rayleasereapfailed
      - {alertname: RayLeaseReapFailed, eval_time: 40m}

  - interval: 1m
    input_series:
      - {series: 'lease_reaper_breaker_open{namespace="n", ray_io_cluster="bad"}', values: 1x5 0x5}
      - {series: 'lease_reaper_breaker_open{namespace="n", ray_io_cluster="good"}', values: 0x10}
    alert_rule_test:
      - alertname: RayLeaseBreakerOpen
        eval_time: 2m
        exp_alerts:
          - exp_labels: {namespace: n, ray_io_cluster: bad, severity: critical}
            exp_annotations:
              summary: Kills in n/bad are held until the breaker is reset.
              runbook: docs/runbook.md#rayleasebreakeropen
      - {alertname: RayLeaseBreakerOpen, eval_time: 7m}

  # `good` lets no operator in, but its sidecars see.
  - interval: 1m
    input_series:
      - {series: 'lease_reaper_inspected{namespace="n", ray_io_cluster="bad"}', values: 0x20}
      - {series: 'lease_reaper_inspected{namespace="n", ray_io_cluster="good"}', values: 0x20}
      - {series: 'lease_reaper_sidecar_inspecting{namespace="n", ray_io_cluster="good"}', values: 1x20}
    alert_rule_test: &not-inspected
      - {alertname: RayClusterNotInspected, eval_time: 14m}
      - alertname: RayClusterNotInspected
        eval_time: 16m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: Leaks in n/bad may go unseen.
              runbook: docs/runbook.md#rayclusternotinspected

  # One blind sidecar is enough.
  - interval: 1m
    input_series:
      - {series: 'lease_reaper_inspected{namespace="n", ray_io_cluster="bad"}', values: 1x20}
      - {series: 'lease_reaper_sidecar_inspecting{namespace="n", ray_io_cluster="bad", pod="a"}', values: 1x20}
      - {series: 'lease_reaper_sidecar_inspecting{namespace="n", ray_io_cluster="bad", pod="b"}', values: 0x20}
    alert_rule_test: *not-inspected

  # The leader goes, and the standby does not take over.
  - interval: 1m
    input_series:
      - {series: 'lease_reaper_leader{pod="a"}', values: 1x15 stale}
      - {series: 'lease_reaper_leader{pod="b"}', values: 0x40}
    alert_rule_test:
      - {alertname: RayLeaseReaperDown, eval_time: 20m}
      - alertname: RayLeaseReaperDown
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No replica of the lease reaper is leading.
              runbook: docs/runbook.md#rayleasereaperdown

  - interval: 1m
    input_series:
      - {series: 'lease_reaper_findings{namespace="n", ray_io_cluster="bad", kind="starved-gpu", outcome="advice"}', values: 1x20}
      - {series: 'lease_reaper_findings{namespace="n", ray_io_cluster="good", kind="idle-placement-group", outcome="advice"}', values: 1x20}
    alert_rule_test:
      - {alertname: RayLeaseLeak, eval_time: 16m}
      - alertname: RayGpuStarved
        eval_time: 16m
        exp_alerts:
          - exp_labels: {namespace: n, ray_io_cluster: bad, severity: info}
            exp_annotations:
              summary: A GPU in n/bad is free, but other work has taken its node's CPUs.
              runbook: docs/runbook.md#raygpustarved
