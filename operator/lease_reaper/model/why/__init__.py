"""Puts into words why work waits. `model/fit.py` decides, and these modules explain."""
