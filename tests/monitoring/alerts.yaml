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
              summary: A leak in n/bad has not been reaped. To see why, run `lease-reaper report raycluster/bad -n n`.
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

  - interval: 30s
    input_series:
      - {series: 'lease_reaper_blocked_requests{namespace="n", ray_io_cluster="bad", kind="stale-lease"}', values: 0 1x9 0x9}
      - {series: 'lease_reaper_blocked_requests{namespace="n", ray_io_cluster="good", kind="forgotten-actor"}', values: 1x19}
      - {series: 'lease_reaper_leaked_resources{namespace="n", ray_io_cluster="bad", kind="stale-lease", resource="GPU"}', values: 0 2x4 0x14}
      - {series: 'lease_reaper_leaked_resources{namespace="n", ray_io_cluster="bad", kind="zombie-actor", resource="GPU"}', values: 0 0.5x4 0x14}
      - {series: 'lease_reaper_leaked_resources{namespace="n", ray_io_cluster="bad", kind="stale-lease", resource="CPU"}', values: 0 7x9 0x9}
      - {series: 'lease_reaper_leaked_resources{namespace="n", ray_io_cluster="good", kind="stale-lease", resource="GPU"}', values: 1x19}
    alert_rule_test:
      - alertname: RayLeaseLeakBlocksWork
        eval_time: 2m
        exp_alerts:
          - exp_labels: {namespace: n, ray_io_cluster: bad, severity: critical}
            exp_annotations:
              summary: >-
                Work in n/bad waits for leaked resources, with 2.5 GPU leaked in all.
                To check, run `lease-reaper scan raycluster/bad -n n`. Add --enforce to reap the leaks that it proves.
              runbook: docs/runbook.md#rayleaseleakblockswork
      - alertname: RayLeaseLeakBlocksWork
        eval_time: 4m
        exp_alerts:
          - exp_labels: {namespace: n, ray_io_cluster: bad, severity: critical}
            exp_annotations:
              summary: >-
                Work in n/bad waits for leaked resources other than GPUs.
                To check, run `lease-reaper scan raycluster/bad -n n`. Add --enforce to reap the leaks that it proves.
              runbook: docs/runbook.md#rayleaseleakblockswork
      - {alertname: RayLeaseLeakBlocksWork, eval_time: 7m}

  # The first reap of `bad` comes before its first scrape. That of `good` is long past.
  - interval: 1m
    input_series:
      - {series: 'lease_reaper_reaps_total{namespace="n", ray_io_cluster="bad", result="reaped"}', values: _x20 1x30 2x30}
      - {series: 'lease_reaper_reaps_total{namespace="n", ray_io_cluster="good", result="reaped"}', values: 1x80}
    alert_rule_test:
      - alertname: RayLeaseReaped
        eval_time: 21m
        exp_alerts: &reaped
          - exp_labels: *warning
            exp_annotations:
              summary: A leak in n/bad was reaped.
              runbook: docs/runbook.md#rayleasereaped
      - {alertname: RayLeaseReaped, eval_time: 40m}
      - {alertname: RayLeaseReaped, eval_time: 53m, exp_alerts: *reaped}
      - {alertname: RayLeaseReaped, eval_time: 70m}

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
              summary: Nothing in n/bad is reaped until its breaker is reset.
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

  # The operator reads the GCS and none of 100 nodes. One pod of `bad` has a sidecar.
  - interval: 1m
    input_series:
      - {series: 'lease_reaper_inspected{namespace="n", ray_io_cluster="bad"}', values: 0x20}
      - {series: 'lease_reaper_nodes{namespace="n", ray_io_cluster="bad", state="uninspected"}', values: 100x20}
      - {series: 'lease_reaper_sidecar_inspecting{namespace="n", ray_io_cluster="bad", pod="a"}', values: 1x20}
      - {series: 'lease_reaper_inspected{namespace="n", ray_io_cluster="good"}', values: 0x20}
      - {series: 'lease_reaper_nodes{namespace="n", ray_io_cluster="good", state="uninspected"}', values: 2x20}
      - {series: 'lease_reaper_sidecars{namespace="n", ray_io_cluster="good", state="unconfirmed"}', values: 2x20}
      - {series: 'lease_reaper_uncovered_pods{namespace="n", ray_io_cluster="good"}', values: 0x20}
      - {series: 'lease_reaper_sidecar_inspecting{namespace="n", ray_io_cluster="good", pod="a"}', values: 1x20}
      - {series: 'lease_reaper_sidecar_inspecting{namespace="n", ray_io_cluster="good", pod="b"}', values: 1x20}
    alert_rule_test: *not-inspected

  # It is locked out of the GCS, so it knows no nodes. One pod has no sidecar.
  - interval: 1m
    input_series:
      - {series: 'lease_reaper_inspected{namespace="n", ray_io_cluster="bad"}', values: 0x20}
      - {series: 'lease_reaper_nodes{namespace="n", ray_io_cluster="bad", state="uninspected"}', values: 0x20}
      - {series: 'lease_reaper_uncovered_pods{namespace="n", ray_io_cluster="bad"}', values: 1x20}
      - {series: 'lease_reaper_sidecar_inspecting{namespace="n", ray_io_cluster="bad", pod="a"}', values: 1x20}
    alert_rule_test: *not-inspected

  # Of two sidecars, one answers neither the operator nor Prometheus. Those of `good` are not scraped.
  - interval: 1m
    input_series:
      - {series: 'lease_reaper_sidecars{namespace="n", ray_io_cluster="good", state="inspecting"}', values: 2x20}
      - {series: 'lease_reaper_sidecars{namespace="n", ray_io_cluster="good", state="unconfirmed"}', values: 0x20}
      - {series: 'lease_reaper_sidecars{namespace="n", ray_io_cluster="bad", state="inspecting"}', values: 1x20}
      - {series: 'lease_reaper_sidecars{namespace="n", ray_io_cluster="bad", state="unconfirmed"}', values: 1x20}
      - {series: 'lease_reaper_sidecar_inspecting{namespace="n", ray_io_cluster="bad", pod="a"}', values: 1x20}
    alert_rule_test: *not-inspected

  # One blind sidecar is enough.
  - interval: 1m
    input_series:
      - {series: 'lease_reaper_inspected{namespace="n", ray_io_cluster="bad"}', values: 1x20}
      - {series: 'lease_reaper_sidecar_inspecting{namespace="n", ray_io_cluster="bad", pod="a"}', values: 1x20}
      - {series: 'lease_reaper_sidecar_inspecting{namespace="n", ray_io_cluster="bad", pod="b"}', values: 0x20}
    alert_rule_test: *not-inspected

  # A leader that says nothing of any cluster, then one that scans them all, then one that does not.
  - interval: 1m
    input_series:
      - {series: 'lease_reaper_leader{pod="a"}', values: 1x60}
      - {series: 'lease_reaper_leader{pod="b"}', values: 0x60}
      - {series: 'lease_reaper_unscanned_clusters{pod="a"}', values: _x15 0x20 1x20}
    alert_rule_test:
      - alertname: RayLeaseReaperNotScanning
        eval_time: 12m
        exp_alerts: &not-scanning
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The lease reaper leads, but is not scanning every RayCluster.
              runbook: docs/runbook.md#rayleasereapernotscanning
      - {alertname: RayLeaseReaperNotScanning, eval_time: 34m}
      - {alertname: RayLeaseReaperNotScanning, eval_time: 50m, exp_alerts: *not-scanning}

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

  # In `good`, advice blocks nothing, or only briefly, and what a leak blocks has another alert.
  - interval: 1m
    input_series:
      - {series: 'lease_reaper_blocked_requests{namespace="n", ray_io_cluster="bad", kind="forgotten-actor"}', values: 2x10 0x10}
      - {series: 'lease_reaper_blocked_requests{namespace="n", ray_io_cluster="bad", kind="pinned-arguments"}', values: 0x20}
      - {series: 'lease_reaper_findings{namespace="n", ray_io_cluster="bad", kind="pinned-arguments", outcome="advice"}', values: 0x10 1x10}
      - {series: 'lease_reaper_findings{namespace="n", ray_io_cluster="good", kind="forgotten-actor", outcome="advice"}', values: 1x20}
      - {series: 'lease_reaper_blocked_requests{namespace="n", ray_io_cluster="good", kind="forgotten-actor"}', values: 0x3 1x3 0x14}
      - {series: 'lease_reaper_blocked_requests{namespace="n", ray_io_cluster="good", kind="stale-lease"}', values: 1x20}
    alert_rule_test:
      - {alertname: RayWorkBlocked, eval_time: 4m}
      - alertname: RayWorkBlocked
        eval_time: 7m
        exp_alerts:
          - exp_labels: {namespace: n, ray_io_cluster: bad, kind: forgotten-actor, severity: warning}
            exp_annotations:
              summary: Work in n/bad is blocked, and the advice forgotten-actor says why. To read it, run `lease-reaper report raycluster/bad -n n`.
              runbook: docs/runbook.md#rayworkblocked
      - alertname: RayWorkBlocked
        eval_time: 17m
        exp_alerts:
          - exp_labels: {namespace: n, ray_io_cluster: bad, kind: pinned-arguments, severity: warning}
            exp_annotations:
              summary: Work in n/bad is blocked, and the advice pinned-arguments says why. To read it, run `lease-reaper report raycluster/bad -n n`.
              runbook: docs/runbook.md#rayworkblocked

  - interval: 1m
    input_series:
      - {series: 'lease_reaper_findings{namespace="n", ray_io_cluster="bad", kind="idle-gpu", outcome="advice"}', values: 1x10 0x10}
      - {series: 'lease_reaper_findings{namespace="n", ray_io_cluster="good", kind="idle-gpu", outcome="advice"}', values: 0x20}
      - {series: 'lease_reaper_findings{namespace="n", ray_io_cluster="good", kind="stale-request", outcome="advice"}', values: 1x20}
    alert_rule_test:
      - alertname: RayGpuIdle
        eval_time: 6m
        exp_alerts:
          - exp_labels: {namespace: n, ray_io_cluster: bad, severity: info}
            exp_annotations:
              summary: GPUs in n/bad are held but do no work. To see whose they are, run `lease-reaper report raycluster/bad -n n`.
              runbook: docs/runbook.md#raygpuidle
      - {alertname: RayGpuIdle, eval_time: 13m}
