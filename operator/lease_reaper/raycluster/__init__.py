"""Talks to the GCS, raylets, workers and agents of any Ray version, with no Ray installed."""
