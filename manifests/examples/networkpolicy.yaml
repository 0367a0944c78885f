# Lets the operator into one RayCluster whose ingress is already restricted. Replace `example`.
# Do not use it on a cluster whose ingress is open: once a policy selects a pod, that pod refuses
# all traffic that no policy allows.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: example-allow-ray-lease-reaper
spec:
  podSelector:
    matchLabels:
      ray.io/cluster: example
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
