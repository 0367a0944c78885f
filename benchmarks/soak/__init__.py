"""The chaos soak: healthy work, real leaks and faults, beside a reaper or another killer."""
