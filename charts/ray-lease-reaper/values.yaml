# The mode of every cluster that has no leasereaper.dev/mode annotation. audit only reports leaks,
# enforce also kills them, and "off" does not inspect the cluster.
mode: audit
# Never kill anything, even where the mode or an annotation says enforce.
dryRun: false
# Also kill a worker that holds a lease for no live actor and does not answer. This is off by
# default, because a firewall can make a healthy worker look silent.
reapUnresponsiveWorkers: false
# Let sidecars kill a child process that has outlived its worker and keeps an accelerator open.
reapOrphanChildren: false
# Grace periods, limits and intervals, such as reapsPerMinute. See docs/configuration.md.
settings: {}

# The label that names a cluster's team: on the RayCluster, its RayService or RayJob, or its
# Namespace. With no such label, the team is the namespace's name.
teamLabel: team
# The key of a Ray job's metadata that names its user.
userKey: user
# How long each day's GpuUsage is kept.
usageRetentionDays: 92

# The namespaces to watch. Empty means all or, with singleNamespaceInstall, the release's own.
watchNamespace: []
# Create a Role in each watched namespace, instead of a ClusterRole.
singleNamespaceInstall: false

image:
  repository: ray-lease-reaper
  # Default: the chart's appVersion.
  tag: ""
  # An image digest, as sha256:... If it is set, it takes precedence over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 1
leaderElectionEnabled: true
podDisruptionBudget:
  enabled: true

rbacEnable: true
rbac:
  # Let the operator get Secrets, which hold the tokens and TLS files of Ray clusters.
  secrets:
    enabled: true
    # Allow only the Secrets with these names. Empty allows any.
    names: []
  # Let the built-in roles view, edit and admin read LeaseReports, GpuReports and GpuUsage. This
  # needs a ClusterRole, so the default is true unless singleNamespaceInstall is on.
  aggregateToView: null
serviceAccount:
  create: true
  name: ""
  annotations: {}

# The admission webhook adds the sidecar to new Ray pods whose Namespace or template has the label
# `leasereaper.dev/inject: enabled`. See docs/sidecar.md.
webhook:
  enabled: false
  # The port of the operator's pod. A private GKE cluster lets its control plane reach only 443 and
  # 10250. Choose another where the pod shares an address with a kubelet, as on EKS Fargate.
  port: 10250
  sidecar:
    # Default: the operator's image. Every labelled namespace must be able to pull it.
    image: ""
    # Each amount is both the sidecar's request and its limit.
    cpu: 200m
    memory: 192Mi
    # The sidecar's grace periods and intervals, such as processGraceSeconds. See
    # docs/configuration.md.
    settings: {}
  # The uid that Ray runs as in pods that do not set one. Default: 1000, as in Ray's own images.
  rayUid: null
  # How many workers a raylet lists in its debug dump. 0 keeps Ray's default of 128.
  workerCap: 10000
  # How often a raylet writes its debug dump. 0 keeps Ray's default of 10 seconds.
  dumpPeriodSeconds: 0
  # Without cert-manager the operator makes and renews the certificate.
  certManager:
    enabled: false
    # Default: an Issuer that the chart creates.
    issuerRef: {}

service:
  type: ClusterIP
  port: 8080

networkPolicy:
  # Allow connections only from Ray pods with a sidecar, the chart's test, and the peers in `from`.
  enabled: false
  # More NetworkPolicy peers, such as your Prometheus.
  from: []

# The two monitors and the PrometheusRule need the Prometheus Operator's CRDs.
metrics:
  # Labels for all three objects. kube-prometheus-stack selects them by `release: ITS-NAME`.
  labels: {}
  serviceMonitor:
    enabled: false
    interval: 30s
    # Keeps the label `namespace` set to the Ray cluster's namespace, instead of the operator's. The
    # dashboard and the alerts rely on that.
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
# Labels for every object.
commonLabels: {}
# Labels and annotations for the operator's pods.
labels: {}
annotations: {}
env: []
nodeSelector: {}
affinity: {}
tolerations: []
# A constraint without a labelSelector gets the one that selects the operator's pods.
topologySpreadConstraints: []
priorityClassName: ""
extraVolumes: []
extraVolumeMounts: []
