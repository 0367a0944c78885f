{{- if .Values.webhook.enabled }}
{{- if semverCompare "<1.29.0-0" .Capabilities.KubeVersion.Version }}
{{- fail "webhook.enabled needs Kubernetes 1.29. On older versions, the sidecar would keep Ray from starting." }}
{{- end }}
{{- $name := include "ray-lease-reaper.fullname" . }}
{{- $named := dict "root" . "suffix" "-webhook" }}
{{- $certManager := .Values.webhook.certManager.enabled }}
{{- $label := "leasereaper.dev/inject" }}
{{- $on := dict "key" $label "operator" "In" "values" (list "enabled" "true") }}
{{- $notOn := merge (dict "operator" "NotIn") $on }}
{{- $notOff := dict "key" $label "operator" "NotIn" "values" (list "disabled" "false") }}
{{- /* Selectors have no "or", so there is one webhook for a labelled namespace and one for a labelled pod. */}}
{{- $entries := dict "namespace" (list $on $notOff) "pod" (list $notOn $on) }}
{{- $installed := lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" $name }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" . "clusterWide" true) | nindent 2 }}
  annotations:
    # Without this, AKS adds to each namespaceSelector, and Helm 4 and GitOps tools see a conflict.
    admissions.enforcer/disabled: "true"
    {{- if $certManager }}
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ $name }}-webhook
    {{- end }}
webhooks:
  {{- range $place, $selectors := $entries }}
  {{- $entry := printf "%s.sidecar.leasereaper.dev" $place }}
  {{- $namespaces := list (first $selectors) }}
  {{- with include "ray-lease-reaper.namespaces" $ }}
  {{- $namespaces = append $namespaces (dict "key" "kubernetes.io/metadata.name" "operator" "In" "values" (splitList " " .)) }}
  {{- end }}
  {{- /*
  A platform that has added its own exclusions owns the whole selector, and Helm 4 may then apply
  only the same value. So the installed selector stays, unless our part of it has changed.
  */}}
  {{- range $installed.webhooks }}
  {{- if eq .name $entry }}
  {{- $present := dig "namespaceSelector" "matchExpressions" list . }}
  {{- $ours := list }}
  {{- range $present }}
  {{- if or (eq .key $label) (and (eq .key "kubernetes.io/metadata.name") (eq .operator "In")) }}
  {{- $ours = append $ours . }}
  {{- end }}
  {{- end }}
  {{- if eq (toJson $ours) (toJson $namespaces) }}{{ $namespaces = $present }}{{ end }}
  {{- end }}
  {{- end }}
  - name: {{ $entry }}
    admissionReviewVersions: [v1]
    sideEffects: None
    # A Ray pod must be able to start even if the operator is down.
    failurePolicy: Ignore
    timeoutSeconds: 3
    # A later webhook may change Ray's user, and the sidecar must then follow.
    reinvocationPolicy: IfNeeded
    clientConfig:
      service:
        name: {{ $name }}
        namespace: {{ $.Release.Namespace | quote }}
        path: /sidecar
        port: 443
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
        scope: Namespaced
    namespaceSelector:
      matchExpressions:
        {{- range $namespaces }}
        - {{ toJson . }}
        {{- end }}
    objectSelector:
      matchExpressions:
        - {{ last $selectors | toJson }}
        - {key: ray.io/node-type, operator: In, values: [head, worker]}
  {{- end }}
{{- if $certManager }}
{{- $issuer := .Values.webhook.certManager.issuerRef }}
{{- if not $issuer }}
{{- $authority := dict "root" . "suffix" "-webhook-ca" }}
---
# A long-lived CA, so that caBundle stays valid while a renewed certificate reaches the pods.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "ray-lease-reaper.metadata" $authority | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "ray-lease-reaper.metadata" $authority | nindent 2 }}
spec:
  isCA: true
  commonName: ray-lease-reaper
  duration: 87600h
  secretName: {{ $name }}-webhook-ca
  issuerRef: {name: {{ $name }}-webhook-ca}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "ray-lease-reaper.metadata" $named | nindent 2 }}
spec:
  ca: {secretName: {{ $name }}-webhook-ca}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "ray-lease-reaper.metadata" $named | nindent 2 }}
spec:
  secretName: {{ $name }}-webhook-issued
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  issuerRef: {{ $issuer | default (dict "name" (printf "%s-webhook" $name)) | toJson }}
{{- else }}
---
# The operator writes the certificate into this Secret, and renews it.
apiVersion: v1
kind: Secret
metadata:
  {{- include "ray-lease-reaper.metadata" $named | nindent 2 }}
{{- if .Values.rbacEnable }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "ray-lease-reaper.metadata" $named | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $name }}-webhook]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "ray-lease-reaper.metadata" $named | nindent 2 }}
{{ include "ray-lease-reaper.binding" (dict "root" . "kind" "Role" "name" (printf "%s-webhook" $name)) }}
{{- $_ := set $named "clusterWide" true }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "ray-lease-reaper.metadata" $named | nindent 2 }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "ray-lease-reaper.metadata" $named | nindent 2 }}
{{ include "ray-lease-reaper.binding" (dict "root" . "kind" "ClusterRole" "name" (printf "%s-webhook" $name)) }}
{{- end }}
{{- end }}
{{- end }}
