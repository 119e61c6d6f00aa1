"""Finding the torch release at which a behaviour changes."""
