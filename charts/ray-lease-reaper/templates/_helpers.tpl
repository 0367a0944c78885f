{{/*
`helm upgrade --reuse-values` takes no defaults from values.yaml. So a value that was added after
0.2.0, such as webhook.port, may be missing, and the templates must supply its default.
*/}}

{{- define "ray-lease-reaper.name" -}}
{{- default .Chart.Name .Values.nameOverride | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "ray-lease-reaper.fullname" -}}
{{- $name := include "ray-lease-reaper.name" . }}
{{- $usual := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) }}
{{- default $usual .Values.fullnameOverride | trunc 53 | trimSuffix "-" }}
{{- end }}

{{- define "ray-lease-reaper.selectorLabels" -}}
app.kubernetes.io/name: {{ include "ray-lease-reaper.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "ray-lease-reaper.labels" -}}
{{- $own := dict "app.kubernetes.io/version" .Chart.AppVersion "app.kubernetes.io/managed-by" .Release.Service }}
{{- merge (include "ray-lease-reaper.selectorLabels" . | fromYaml) $own (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* An object's metadata. Takes root, and optionally suffix, labels, and namespace or clusterWide. */}}
{{- define "ray-lease-reaper.metadata" -}}
name: {{ include "ray-lease-reaper.fullname" .root }}{{ .suffix }}
{{- if not .clusterWide }}
namespace: {{ .namespace | default .root.Release.Namespace | quote }}
{{- end }}
labels:
  {{- merge (dict) (.labels | default dict) (include "ray-lease-reaper.labels" .root | fromYaml) | toYaml | nindent 2 }}
{{- end }}

{{- define "ray-lease-reaper.image" -}}
{{- if regexMatch ":[^/@]*$" .Values.image.repository }}
{{- fail "image.repository ends in a tag or a digest. Put that in image.tag or image.digest." }}
{{- end -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{- define "ray-lease-reaper.url" -}}
http://{{ include "ray-lease-reaper.fullname" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
{{- end }}

{{- define "ray-lease-reaper.webhookPort" -}}
{{- .Values.webhook.port | default 10250 | int }}
{{- end }}

{{/*
The annotations of the operator's pods. Where they keep ports out of Istio's mesh, the webhook's
port is added to those, because the API server is never in the mesh.
*/}}
{{- define "ray-lease-reaper.podAnnotations" -}}
{{- $annotations := deepCopy .Values.annotations }}
{{- $key := "traffic.sidecar.istio.io/excludeInboundPorts" }}
{{- if and .Values.webhook.enabled (get $annotations $key) }}
{{- $ports := get $annotations $key | nospace | splitList "," }}
{{- $_ := set $annotations $key (append $ports (include "ray-lease-reaper.webhookPort" .) | uniq | join ",") }}
{{- end }}
{{- toYaml $annotations }}
{{- end }}

{{/* The operator's settings for the webhook, as JSON. A null setting keeps the operator's default. */}}
{{- define "ray-lease-reaper.webhookSettings" -}}
{{- $sidecar := .Values.webhook.sidecar }}
{{- $secrets := list }}
{{- if not $sidecar.image }}
{{- range .Values.imagePullSecrets }}{{ $secrets = append $secrets .name }}{{ end }}
{{- end }}
{{- dict
  "image" ($sidecar.image | default (include "ray-lease-reaper.image" .))
  "operatorUrl" (include "ray-lease-reaper.url" .)
  "sidecarCpu" $sidecar.cpu
  "sidecarMemory" $sidecar.memory
  "webhookListen" (printf ":%s" (include "ray-lease-reaper.webhookPort" .))
  "webhookName" (include "ray-lease-reaper.fullname" .)
  "webhookMakesCertificates" (not .Values.webhook.certManager.enabled)
  "webhookPullSecrets" (join " " $secrets)
  "webhookSidecarSettings" $sidecar.settings
  "webhookRayUid" .Values.webhook.rayUid
  "webhookWorkerCap" .Values.webhook.workerCap
  "webhookDumpPeriodSeconds" .Values.webhook.dumpPeriodSeconds
  | toJson }}
{{- end }}

{{- define "ray-lease-reaper.serviceAccountName" -}}
{{- .Values.serviceAccount.name | default (ternary (include "ray-lease-reaper.fullname" .) "default" .Values.serviceAccount.create) }}
{{- end }}

{{/* The watched namespaces, separated by spaces. Empty means every namespace. */}}
{{- define "ray-lease-reaper.namespaces" -}}
{{- join " " .Values.watchNamespace | default (ternary .Release.Namespace "" .Values.singleNamespaceInstall) }}
{{- end }}

{{- define "ray-lease-reaper.mode" -}}
{{- if kindIs "bool" .Values.mode }}off{{ else }}{{ .Values.mode }}{{ end }}
{{- end }}

{{/* docs/security.md says what each permission is for. */}}
{{- define "ray-lease-reaper.rules" -}}
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch]
- apiGroups: [ray.io]
  resources: [rayclusters, rayservices, rayjobs]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
- apiGroups: [ray.io]
  resources: [raycronjobs]
  verbs: [get]
{{- if .Values.webhook.enabled }}
- apiGroups: [""]
  resources: [resourcequotas, limitranges]
  verbs: [list]
{{- end }}
- apiGroups: [""]
  resources: [events]
  verbs: [create]
- apiGroups: [leasereaper.dev]
  resources: [leasereports, gpureports, gpuusages]
  verbs: [get, list, create, update, delete]
{{- if .Values.rbac.secrets.enabled }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [get]
  {{- with .Values.rbac.secrets.names }}
  resourceNames: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The body of a role binding. Takes root, and the kind and name of the role. */}}
{{- define "ray-lease-reaper.binding" -}}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ .kind }}
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "ray-lease-reaper.serviceAccountName" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}

{{/* The fields that the operator's pod and the test pod have in common. */}}
{{- define "ray-lease-reaper.placement" -}}
enableServiceLinks: false
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" }}
{{- with index $.Values $key }}
{{ $key }}:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
