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
  # sha256:..., which then decides instead of the tag.
  digest: ""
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
  # Lets the built-in roles view, edit and admin read LeaseReports. It takes a ClusterRole, so the
  # default is true unless singleNamespaceInstall is on.
  aggregateToView: null
serviceAccount:
  create: true
  name: ""
  annotations: {}

# Gives the sidecar to new Ray pods whose Namespace or template has the label
# leasereaper.dev/inject: enabled. See docs/sidecar.md.
webhook:
  enabled: false
  # The port of the operator's pod. A private GKE cluster lets its control plane reach only 443 and
  # 10250. Choose another where the pod shares an address with a kubelet, as on EKS Fargate.
  port: 10250
  sidecar:
    # Default: the operator's. Every labelled namespace must be able to pull it.
    image: ""
    # Each is both the request and the limit.
    cpu: 200m
    memory: 192Mi
    # Its graces and intervals, such as processGraceSeconds. See docs/configuration.md.
    settings: {}
  # The uid of Ray in pods that name none. Default: 1000, as in Ray's own images.
  rayUid: null
  # How many workers a raylet lists in its dump. 0 leaves Ray's 128.
  workerCap: 10000
  # How often a raylet writes its dump. 0 leaves Ray's 10.
  dumpPeriodSeconds: 0
  # Without cert-manager the operator makes and renews the certificate.
  certManager:
    enabled: false
    # Default: an Issuer of the chart's own.
    issuerRef: {}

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
  # For all three. kube-prometheus-stack selects by `release: ITS-NAME`.
  labels: {}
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
    # The URL of your copy of docs/runbook.md. Each alert's runbook_url adds an anchor to it.
    runbookUrl: ""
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
# For every object.
commonLabels: {}
# For the operator's pods.
labels: {}
annotations: {}
env: []
nodeSelector: {}
affinity: {}
tolerations: []
# One without a labelSelector gets the operator's.
topologySpreadConstraints: []
priorityClassName: ""
extraVolumes: []
extraVolumeMounts: []
