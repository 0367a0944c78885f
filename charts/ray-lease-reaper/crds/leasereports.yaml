# A stored format: fields may be added, and never renamed, retyped or removed.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: leasereports.leasereaper.dev
spec:
  group: leasereaper.dev
  scope: Namespaced
  names: {kind: LeaseReport, plural: leasereports, singular: leasereport, shortNames: [lr]}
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
        - {name: Blocked, type: integer, jsonPath: .status.blockedRequests}
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Owner, type: string, jsonPath: .status.owner.name}
        - {name: Mode from, type: string, jsonPath: .status.modeSource, priority: 1}
        - {name: Sidecars, type: integer, jsonPath: .status.sidecars.inspecting, priority: 1}
        - {name: Owner kind, type: string, jsonPath: .status.owner.kind, priority: 1}
        - {name: Action needed, type: string, jsonPath: ".status.actionNeeded[0]", priority: 1}
      schema:
        openAPIV3Schema:
          type: object
          description: What the operator has found in the RayCluster of the same name. Only the operator writes it.
          properties:
            status:
              type: object
              properties:
                actionNeeded:
                  type: array
                  description: The trouble in a few sentences, with the worst first, and what to do next. Absent if there is none.
                  items: {type: string}
                clusterUID: {type: string}
                team: {type: string}
                owner:
                  type: object
                  description: The RayService or RayJob that owns the cluster.
                  properties:
                    kind: {type: string}
                    name: {type: string}
                mode: {type: string, description: "audit, enforce, off or gone."}
                modeSource: {type: string, description: "The object whose annotation sets the mode, or the Helm value."}
                annotatedAncestors:
                  type: array
                  description: The Namespace and the RayCronJob, if they have annotations. While one of these cannot be read, nothing is killed.
                  items: {type: string}
                state: {type: string, description: "Leaking, WorkBlocked, Gone, or else the reason of the condition Inspected."}
                leakedGPUs: {type: number, description: The GPUs that proven leaks hold now.}
                blockedRequests: {type: integer, description: "How many actors, tasks and placement groups wait because of a finding. Each finding counts up to 100."}
                reclaimedGPUs: {type: number, description: The GPUs that reaps have freed so far.}
                nodes: {type: integer}
                nodesInspected: {type: integer}
                sidecars:
                  type: object
                  description: Absent where no pod has a sidecar or has asked the webhook for one.
                  properties:
                    pods: {type: integer, description: The cluster's head and worker pods.}
                    injected: {type: integer, description: The pods that have a sidecar.}
                    inspecting: {type: integer, description: The pods whose sidecar confirms that it inspects its node.}
                    skipped:
                      type: array
                      description: The five commonest reasons why a pod has no sidecar that runs.
                      items:
                        type: object
                        properties:
                          reason: {type: string}
                          pods: {type: integer}
                uninspectedNodes:
                  type: array
                  description: The first ten digits of the ids of up to 5,000 nodes that could not be read. Sidecars take over those nodes, where there are any.
                  items: {type: string}
                lastScanTime:
                  type: string
                  format: date-time
                  description: The time of the last scan. While nothing else changes, it is updated every five minutes.
                goneSince:
                  type: string
                  format: date-time
                  description: When the RayCluster was found to be gone. The report is deleted 30 days later.
                conditions:
                  type: array
                  description: Inspected, KillsHeld, ManualReapsHeld, NeedsSidecar and, with sidecars, SidecarsInspecting. If something is wrong, the message says what to do.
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
                  description: Up to 50 current findings, with leaks first, and then those that block work.
                  items: &finding
                    type: object
                    properties:
                      kind: {type: string}
                      outcome: {type: string}
                      heldBecause: {type: string}
                      reason: {type: string}
                      nodeID: {type: string}
                      nodeAddress: {type: string}
                      pod: {type: string}
                      workerGroup: {type: string}
                      gpuModel: {type: string}
                      team: {type: string}
                      jobID: {type: string}
                      submissionID: {type: string, description: The job's id in Ray's Jobs API.}
                      user: {type: string, description: The user that the job's metadata names.}
                      failover: {type: string, description: "The time of the failover that caused the leak, if known. This is when the new head started."}
                      blockedRequests: {type: integer, description: "How many actors, tasks and placement groups the finding blocks, up to 100."}
                      blocks:
                        type: array
                        description: The three blocked requests that have waited longest.
                        items:
                          type: object
                          properties:
                            type: {type: string}
                            name: {type: string}
                            since: {type: string}
                            sinceIsFirstSeen: {type: boolean, description: "Ray has lost the time of the request, which may have waited for longer."}
                            submissionID: {type: string}
                            user: {type: string}
                            resources: {type: object, additionalProperties: {type: number}}
                      subject: {type: string, description: "What the finding is about, such as a worker's id. It is unique on its node."}
                      workerID: {type: string}
                      pid: {type: integer}
                      className: {type: string}
                      resources: &amounts
                        type: object
                        additionalProperties: {type: number}
                      firstSeen: {type: string}
                      changed: {type: string}
                      wouldReapSince: {type: string, description: When an audit first found that enforce would reap it.}
                      ending: {type: string, description: "How it was seen to end: healthy, reaped-by-a-person, reaped, worker-gone, node-gone, cluster-gone, went-away, unwatched or unknown."}
                      ended: {type: string, description: "In pastFindings: when the leak was found to have ended."}
                      seenBy: {type: string, description: "operator, sidecar, or person for a manual reap."}
                      unwatched: {type: boolean, description: "In pastFindings: the mode was set to off while the leak still existed."}
                      evidence: {type: object, x-kubernetes-preserve-unknown-fields: true}
                findingsOmitted: {type: integer}
                pendingKills:
                  type: array
                  description: Up to 100 kills that are about to be sent, or whose result has not been seen yet. The next leader verifies them.
                  items:
                    type: object
                    properties:
                      reaper: {type: string, description: The name that Ray's record of the death will have.}
                      finding: *finding
                recentReaps:
                  type: array
                  description: The latest 20 reaps, newest first.
                  items: *finding
                pastFindings:
                  type: array
                  description: The latest 20 proven leaks that ended without a reap. Would-be reaps that turned out to be healthy come first, and are dropped last.
                  items: *finding
                totals:
                  type: object
                  properties:
                    reaps: {type: integer}
                    failedReaps: {type: integer}
                    unverifiedReaps: {type: integer, description: Kills whose result nobody saw. Absent while 0.}
                    gcsRestarts: {type: integer}
                    reclaimed: *amounts
                    leakedSeconds: *amounts
                    watchedSeconds: {type: integer, description: The time in which the operator inspected every node. Absent while 0.}
                    wouldBeReaps:
                      type: object
                      description: The number of would-be reaps that have ended, by their ending.
                      additionalProperties: {type: integer}
                countedSidecarReaps:
                  type: array
                  description: Digests and times that keep a sidecar's or a person's reap from being added to the totals twice.
                  items: {type: string}
                breaker:
                  type: object
                  properties:
                    open: {type: boolean}
                    failures: {type: integer, description: Reaps in a row that freed nothing.}
                    lastReset: {type: string, description: The value of leasereaper.dev/reset-breaker that the operator last acted on.}
