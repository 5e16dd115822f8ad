"""ReVisE: the recursion, and one file per backbone."""
