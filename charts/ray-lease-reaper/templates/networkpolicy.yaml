{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "ray-lease-reaper.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "ray-lease-reaper.selectorLabels" . | nindent 6 }}
  # Egress stays open: raylets and workers listen on random ports.
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: http
      from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              leasereaper.dev/sidecar: "true"
        - podSelector:
            matchLabels:
              leasereaper.dev/test-of: {{ include "ray-lease-reaper.fullname" . }}
        {{- with .Values.networkPolicy.from }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- if .Values.webhook.enabled }}
    # The webhook's port is open to all, because no selector can match the API server.
    - ports:
        - port: webhook
    {{- end }}
{{- end }}
