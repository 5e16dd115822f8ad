"""The measurements behind the docs. Run each as `python -m benchmarks.NAME` from the repository's root."""
