"""Pictures and HTML that show what a model said, and where it looked."""
