"""What a user would run in place of this project."""
