# A stored format: fields may be added, and never renamed, retyped or removed.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: leasereports.leasereaper.dev
spec:
  group: leasereaper.dev
  scope: Namespaced
  names: {kind: LeaseReport, plural: leasereports, singular: leasereport}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Mode, type: string, jsonPath: .status.mode}
        - {name: Leaked GPUs, type: number, jsonPath: .status.leakedGPUs}
        - {name: Reclaimed GPUs, type: number, jsonPath: .status.reclaimedGPUs}
        - {name: Nodes, type: integer, jsonPath: .status.nodes}
        - {name: Inspected, type: integer, jsonPath: .status.nodesInspected}
        - {name: Last scan, type: date, jsonPath: .status.lastScanTime}
        - name: State
          type: string
          jsonPath: .status.conditions[?(@.type=="Inspected")].reason
      schema:
        openAPIV3Schema:
          type: object
          description: What the operator has found in the RayCluster of the same name. Only the operator writes it.
          properties:
            status:
              type: object
              properties:
                clusterUID: {type: string}
                owner:
                  type: object
                  description: The RayService or RayJob that owns the cluster, and this report.
                  properties:
                    kind: {type: string}
                    name: {type: string}
                mode: {type: string, description: "audit, enforce or off."}
                leakedGPUs: {type: number, description: Held by proven leaks now.}
                reclaimedGPUs: {type: number, description: Given back by reaps so far.}
                nodes: {type: integer}
                nodesInspected: {type: integer}
                uninspectedNodes:
                  type: array
                  description: The first ten digits of the ids of up to 5,000 nodes that could not be read. Their sidecars stand in.
                  items: {type: string}
                lastScanTime:
                  type: string
                  format: date-time
                  description: The last sweep. While nothing changes it is written every five minutes.
                goneSince:
                  type: string
                  format: date-time
                  description: When the RayCluster was found to be gone. The report is deleted 30 days later.
                conditions:
                  type: array
                  description: Inspected, KillsHeld and NeedsSidecar. Each message says what to do.
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                findings:
                  type: array
                  description: Up to 50 current findings, leaks of GPUs first.
                  items: &finding
                    type: object
                    properties:
                      kind: {type: string}
                      outcome: {type: string}
                      heldBecause: {type: string}
                      reason: {type: string}
                      nodeID: {type: string}
                      nodeAddress: {type: string}
                      workerID: {type: string}
                      pid: {type: integer}
                      className: {type: string}
                      resources: &amounts
                        type: object
                        additionalProperties: {type: number}
                      firstSeen: {type: string}
                      changed: {type: string}
                      seenBy: {type: string, description: operator or sidecar.}
                      evidence: {type: object, x-kubernetes-preserve-unknown-fields: true}
                findingsOmitted: {type: integer}
                recentReaps:
                  type: array
                  description: The latest 20, newest first.
                  items: *finding
                pastFindings:
                  type: array
                  description: The latest 20 proven leaks that ended without a reap.
                  items: *finding
                totals:
                  type: object
                  properties:
                    reaps: {type: integer}
                    failedReaps: {type: integer}
                    gcsRestarts: {type: integer}
                    reclaimed: *amounts
                    leakedSeconds: *amounts
                countedSidecarReaps:
                  type: array
                  description: Digests that keep a sidecar's reap from being added to the totals twice.
                  items: {type: string}
                breaker:
                  type: object
                  properties:
                    open: {type: boolean}
                    failures: {type: integer, description: Reaps in a row that freed nothing.}
                    lastReset: {type: string, description: The value of leasereaper.dev/reset-breaker last acted on.}
