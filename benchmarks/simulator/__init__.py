"""Many Ray nodes on loopback, made from the replies of a real cluster."""
