"""Parses options, calls one function, prints."""
