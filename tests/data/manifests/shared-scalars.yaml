apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: example
  labels: &labels {team: a,}
spec:
  headGroupSpec:
    template:
      metadata:
        labels: *labels
      spec:
        hostPID: no
        shareProcessNamespace: ~
        initContainers: &init
          - {name: wait, image: busybox, tty: on, args: [1:30, 2027-01-31, "on"], mode: 0644}
        containers: [{name: ray, image: ray}]
  workerGroupSpecs:
    - groupName: root
      template:
        metadata: null
        spec: {initContainers: *init, containers: [{name: ray, image: ray, securityContext: {runAsUser: 0}}]}
    - groupName: numbers
      template:
        metadata: {labels}
        spec:
          containers:
            - name: ray
              image: ray
              env: [{name: RAY_AUTH_TOKEN, value: "0123456789"}]
              args:
                - |
                  no line break at the end