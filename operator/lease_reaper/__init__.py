"""Finds and frees the GPUs that Ray leaks. Only the command line is a public interface."""
