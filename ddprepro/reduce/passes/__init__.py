"""The passes of a reduction. Each is a function that takes the Search, and offers it one kind of change."""
