"""The operator. It reads pods and Ray resources, and writes only Events, reports and a Lease."""
