{{- if and (gt (int .Values.replicas) 1) (not .Values.leaderElectionEnabled) }}
{{- fail "replicas above 1 need leaderElectionEnabled: true, or every replica would kill." }}
{{- end }}
{{- $webhook := .Values.webhook.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" .) | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if .Values.leaderElectionEnabled }}
    type: RollingUpdate
    {{- else }}
    type: Recreate
    {{- end }}
  selector:
    matchLabels:
      {{- include "ray-lease-reaper.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "ray-lease-reaper.selectorLabels" . | fromYaml) .Values.labels (include "ray-lease-reaper.labels" . | fromYaml) | toYaml | nindent 8 }}
      {{- if .Values.annotations }}
      annotations:
        {{- include "ray-lease-reaper.podAnnotations" . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "ray-lease-reaper.serviceAccountName" . }}
      {{- include "ray-lease-reaper.placement" . | nindent 6 }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- $ours := dict "labelSelector" (dict "matchLabels" (include "ray-lease-reaper.selectorLabels" $ | fromYaml)) }}
        {{- range . }}
        - {{ ternary . (merge (dict) . $ours) (hasKey . "labelSelector") | toJson }}
        {{- end }}
      {{- end }}
      {{- if or $webhook .Values.extraVolumes }}
      volumes:
        {{- if $webhook }}
        - name: webhook
          {{- if .Values.webhook.certManager.enabled }}
          # Optional, so that the operator reaps while cert-manager is not ready.
          secret: {secretName: {{ include "ray-lease-reaper.fullname" . }}-webhook-issued, optional: true}
          {{- else }}
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
          {{- end }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "ray-lease-reaper.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [operator]
          env:
            {{- $settings := dict
              "mode" (include "ray-lease-reaper.mode" .)
              "dryRun" .Values.dryRun
              "reapUnresponsiveWorkers" .Values.reapUnresponsiveWorkers
              "reapOrphanChildren" .Values.reapOrphanChildren
              "watchNamespaces" (include "ray-lease-reaper.namespaces" .)
              "readSecrets" .Values.rbac.secrets.enabled
              "leaderElection" .Values.leaderElectionEnabled
              "leaderElectionName" (include "ray-lease-reaper.fullname" .)
              "logLevel" .Values.logging.level
            }}
            {{- /* An operator refuses a setting that it does not know. So that the image of 0.2.0 still starts, a default is left out. */}}
            {{- range $name, $default := dict "teamLabel" "team" "userKey" "user" "usageRetentionDays" 92 }}
            {{- $value := index $.Values $name | default $default }}
            {{- if ne (toString $value) (toString $default) }}
            {{- $_ := set $settings $name $value }}
            {{- end }}
            {{- end }}
            {{- $sources := list $settings .Values.settings }}
            {{- if $webhook }}
            {{- $sources = append $sources (include "ray-lease-reaper.webhookSettings" . | fromJson) }}
            {{- end }}
            {{- range $source := $sources }}
            {{- range $name, $value := $source }}
            {{- if not (kindIs "invalid" $value) }}
            - name: LEASE_REAPER_{{ snakecase $name | upper }}
              value: {{ toJson $value | trimAll "\"" | quote }}
            {{- end }}
            {{- end }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8080
            {{- if $webhook }}
            - name: webhook
              containerPort: {{ include "ray-lease-reaper.webhookPort" . }}
            {{- end }}
          {{- if or $webhook .Values.extraVolumeMounts }}
          volumeMounts:
            {{- if $webhook }}
            - {name: webhook, mountPath: /run/webhook}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
