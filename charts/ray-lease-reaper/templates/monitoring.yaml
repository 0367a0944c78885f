{{- $labels := .Values.metrics.labels | default dict }}
{{- with .Values.metrics.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" $ "namespace" .namespace "labels" (merge (dict) .additionalLabels $labels)) | nindent 2 }}
spec:
  namespaceSelector:
    matchNames: [{{ $.Release.Namespace | quote }}]
  selector:
    matchLabels:
      {{- include "ray-lease-reaper.selectorLabels" $ | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .interval }}
      honorLabels: {{ .honorLabels }}
{{- end }}
{{- end }}
{{- with .Values.metrics.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" $ "suffix" "-sidecars" "namespace" .namespace "labels" (merge (dict) .additionalLabels $labels)) | nindent 2 }}
spec:
  namespaceSelector:
    {{- with include "ray-lease-reaper.namespaces" $ }}
    matchNames: {{ splitList " " . | toJson }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels:
      leasereaper.dev/sidecar: "true"
    matchExpressions:
      - {key: ray.io/node-type, operator: In, values: [head, worker]}
  podMetricsEndpoints:
    - port: lease-reaper
      path: /metrics
      interval: {{ .interval }}
      honorLabels: true
{{- end }}
{{- end }}
{{- with .Values.metrics.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" $ "namespace" .namespace "labels" (merge (dict) .additionalLabels $labels)) | nindent 2 }}
spec:
  {{- $alerts := $.Files.Get "files/alerts.yaml" | fromYaml }}
  {{- with $base := .runbookUrl }}
  {{- range (first $alerts.groups).rules }}
  {{- $_ := set .annotations "runbook_url" (printf "%s#%s" $base (lower .alert)) }}
  {{- end }}
  {{- end }}
  {{- toYaml $alerts | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.grafanaDashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" $ "suffix" "-dashboard" "namespace" .namespace "labels" .labels) | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  ray-lease-reaper.json: |
    {{- $.Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
