"""Access to Kubernetes, shared by the operator, the webhook and the commands.

`api.py` is the client. `objects.py` reads pods and Ray resources, and `annotations.py`,
`ancestors.py` and `precedence.py` work out what their annotations ask for. `credentials.py`,
`hosts.py` and `port_forward.py` provide what is needed to connect to a RayCluster's pods.

The Kubernetes client library is large once imported, so the sidecar never imports this package.
"""
