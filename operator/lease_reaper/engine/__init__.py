"""The loop: observe, judge, wait out the grace, observe again, reap, verify, report."""
