"""The interface to Ray, and the sharing of slow reads between the nodes of a cluster."""
