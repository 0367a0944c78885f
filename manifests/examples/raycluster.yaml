# A RayCluster with GCS fault tolerance and token auth. It needs a Redis at redis:6379.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: example
  annotations:
    # Change this to enforce once the audit has convinced you.
    leasereaper.dev/mode: audit
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  gcsFaultToleranceOptions:
    redisAddress: redis:6379
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
    template:
      spec:
        containers:
          - name: ray-head
            image: rayproject/ray:2.61.0
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: rayproject/ray:2.61.0-gpu
              resources:
                limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
