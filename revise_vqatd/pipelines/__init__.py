"""The jobs that run on Ray."""
