"""Batching, caches, beam search and precision."""
