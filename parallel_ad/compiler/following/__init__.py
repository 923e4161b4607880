"""Following: the function runs, and its operations are matched against recordings."""
