# audit, enforce or "off", for every cluster that has no leasereaper.dev/mode annotation.
mode: audit
# Overrides every enforce, annotations included.
dryRun: false
# Also reap a worker that holds an unbound lease and does not answer. Silence may be a firewall.
reapUnresponsiveWorkers: false
# Let sidecars end a child that has outlived its worker and holds an accelerator open.
reapOrphanChildren: false
# Graces, limits and intervals, such as reapsPerMinute. See docs/configuration.md.
settings: {}

# The namespaces to watch. Empty means all or, with singleNamespaceInstall, the release's own.
watchNamespace: []
# A Role in each watched namespace instead of a ClusterRole.
singleNamespaceInstall: false

image:
  repository: ray-lease-reaper
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 1
leaderElectionEnabled: true
podDisruptionBudget:
  enabled: true

rbacEnable: true
rbac:
  # `get` on Secrets, for the tokens and TLS files of Ray clusters.
  secrets:
    enabled: true
    # Only these. Empty means any.
    names: []
serviceAccount:
  create: true
  name: ""

service:
  type: ClusterIP
  port: 8080

networkPolicy:
  # Lets only Ray pods with a sidecar, the chart's test and `from` reach the operator.
  enabled: false
  # More NetworkPolicy peers, such as your Prometheus.
  from: []

# These three need the Prometheus Operator's CRDs.
metrics:
  serviceMonitor:
    enabled: false
    interval: 30s
    # Keeps `namespace` as the Ray cluster's. The dashboard and the alerts rely on it.
    honorLabels: true
    namespace: ""
    additionalLabels: {}
  # Scrapes the sidecars.
  podMonitor:
    enabled: false
    interval: 30s
    namespace: ""
    additionalLabels: {}
  prometheusRule:
    enabled: false
    namespace: ""
    additionalLabels: {}

# A ConfigMap for Grafana's dashboard loader.
grafanaDashboard:
  enabled: true
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

logging:
  level: info

# Enough for 2,000 nodes (docs/benchmarks.md). The limit leaves room for the largest reply of a GCS.
resources:
  requests:
    cpu: 100m
    memory: 256Mi
  limits:
    memory: 1Gi

podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

nameOverride: ""
fullnameOverride: ""
# For the operator's pods.
labels: {}
annotations: {}
env: []
nodeSelector: {}
affinity: {}
tolerations: []
priorityClassName: ""
