{{- $name := include "ray-lease-reaper.fullname" . }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  namespace: {{ .Release.Namespace | quote }}
  # With the chart's usual labels, the Service would send requests to this pod.
  labels:
    {{- merge (dict "leasereaper.dev/test-of" $name) (.Values.commonLabels | default dict) | toYaml | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "ray-lease-reaper.placement" . | nindent 2 }}
  containers:
    - name: test
      image: {{ include "ray-lease-reaper.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command:
        - python
        - -c
        - |
          import sys, time, urllib.request
          for _ in range(30):
              try:
                  with urllib.request.urlopen(sys.argv[1], timeout=5):
                      sys.exit(print("The operator has listed the RayClusters."))
              except OSError as error:
                  print(error)
                  time.sleep(2)
          sys.exit("The operator is not ready. Its log says why.")
        - {{ include "ray-lease-reaper.url" . }}/readyz
      securityContext:
        {{- toYaml .Values.securityContext | nindent 8 }}
