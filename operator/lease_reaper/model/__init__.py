"""Plain values: what Ray's GCS, raylets and workers say, and the reaper's own settings.

Nothing here does I/O or reads a clock. A function that needs the time is given it.
"""
