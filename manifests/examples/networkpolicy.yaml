# Lets the operator into the Ray pods of a namespace whose ingress is already restricted.
# Do not apply it where ingress is open: a pod that any policy selects refuses all other traffic.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: allow-ray-lease-reaper
spec:
  podSelector:
    matchExpressions:
      - {key: ray.io/node-type, operator: In, values: [head, worker]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: ray-system
          podSelector:
            matchLabels:
              app.kubernetes.io/name: ray-lease-reaper
      # A raylet's port is random.
      ports:
        - {protocol: TCP, port: 1024, endPort: 65535}
