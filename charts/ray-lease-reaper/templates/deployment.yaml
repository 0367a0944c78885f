{{- if and (gt (int .Values.replicas) 1) (not .Values.leaderElectionEnabled) }}
{{- fail "replicas above 1 need leaderElectionEnabled: true, or every replica would kill." }}
{{- end }}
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
        {{- merge (include "ray-lease-reaper.labels" . | fromYaml) .Values.labels | toYaml | nindent 8 }}
      {{- with .Values.annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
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
            {{- range $source := list $settings .Values.settings }}
            {{- range $name, $value := $source }}
            - name: LEASE_REAPER_{{ snakecase $name | upper }}
              value: {{ toJson $value | trimAll "\"" | quote }}
            {{- end }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8080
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
