apiVersion: ray.io/v1
kind: RayCluster
metadata:
    name: example
spec:
    headGroupSpec:
        template: &template
            metadata:
                # None yet.
            spec:
                initContainers:
                -   # Its keys begin on the next line.
                    name: wait
                    image: busybox
                containers:
                -   name: ray
                    image: ray
                    args:
                    - |+
                        echo "héllo"

    # A comment between two groups.
    workerGroupSpecs:
    -   groupName: same
        template: *template
    -   groupName: empty-values
        template:
            spec:
                initContainers:
                containers:
                -   name: ray
                    image: ray
            metadata:
                labels:
