apiVersion: v1
kind: Service
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" .) | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "ray-lease-reaper.selectorLabels" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
    {{- if .Values.webhook.enabled }}
    - name: https-webhook
      port: 443
      targetPort: webhook
    {{- end }}
