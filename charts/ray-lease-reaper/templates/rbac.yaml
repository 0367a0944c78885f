{{- define "ray-lease-reaper.allRules" -}}
{{ include "ray-lease-reaper.rules" . }}
# A person's `scan --enforce` posts its results as Events, and the operator counts them.
- apiGroups: [""]
  resources: [events]
  verbs: [list]
{{- end }}
{{- $name := include "ray-lease-reaper.fullname" . }}
{{- if .Values.serviceAccount.create }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "ray-lease-reaper.serviceAccountName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "ray-lease-reaper.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- if .Values.rbacEnable }}
{{- $view := .Values.rbac.aggregateToView }}
{{- if ternary $view (not .Values.singleNamespaceInstall) (kindIs "bool" $view) }}
---
# Kubernetes adds these rules to its role `view`, and so to `edit` and `admin`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $labels := dict "rbac.authorization.k8s.io/aggregate-to-view" "true" }}
  {{- include "ray-lease-reaper.metadata" (dict "root" . "suffix" "-view" "clusterWide" true "labels" $labels) | nindent 2 }}
rules:
  - apiGroups: [leasereaper.dev]
    resources: [leasereports, gpureports, gpuusages]
    verbs: [get, list, watch]
{{- end }}
{{- if .Values.singleNamespaceInstall }}
{{- range $namespace := include "ray-lease-reaper.namespaces" . | splitList " " }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" $ "namespace" $namespace) | nindent 2 }}
rules:
  {{- include "ray-lease-reaper.allRules" $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" $ "namespace" $namespace) | nindent 2 }}
{{ include "ray-lease-reaper.binding" (dict "root" $ "kind" "Role" "name" $name) }}
{{- end }}
{{- else }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" . "clusterWide" true) | nindent 2 }}
rules:
  {{- include "ray-lease-reaper.allRules" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" . "clusterWide" true) | nindent 2 }}
{{ include "ray-lease-reaper.binding" (dict "root" . "kind" "ClusterRole" "name" $name) }}
{{- end }}
{{- if .Values.leaderElectionEnabled }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" . "suffix" "-election") | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" . "suffix" "-election") | nindent 2 }}
{{ include "ray-lease-reaper.binding" (dict "root" . "kind" "Role" "name" (printf "%s-election" $name)) }}
{{- end }}
{{- end }}
