"""Finds and frees the GPUs that Ray leaks. The command line is the public interface."""
