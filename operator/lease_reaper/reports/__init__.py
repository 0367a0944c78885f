"""The LeaseReport resource, in which the operator stores its results for one RayCluster."""
