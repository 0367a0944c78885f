apiVersion: v2
name: ray-lease-reaper
description: Finds and frees the GPUs that Ray leaks after a GCS failover. Audits by default.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
keywords: [ray, kuberay, gpu]
