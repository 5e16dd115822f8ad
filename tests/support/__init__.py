"""Tiny models, pictures and local servers, for the tests and the benchmarks."""
