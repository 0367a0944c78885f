{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" .) | nindent 2 }}
spec:
  # Never blocks a drain, even with one replica.
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "ray-lease-reaper.selectorLabels" . | nindent 6 }}
{{- end }}
