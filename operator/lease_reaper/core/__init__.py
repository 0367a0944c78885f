"""What counts as a leak, and when it may be reaped. Pure: no I/O, and the time is passed in."""
