# A RayService with GCS fault tolerance. It needs a Redis at redis:6379, and your own application.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: example
  annotations:
    # Annotate the RayService itself. On the clusters that it creates, an annotation can only stop
    # kills.
    leasereaper.dev/mode: audit
spec:
  serveConfigV2: |
    applications:
      - name: model
        import_path: model:app
  rayClusterConfig:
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
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: rayproject/ray:2.61.0-gpu
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
