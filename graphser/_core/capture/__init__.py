"""Live objects to a `Graph`. No constructor runs, and nothing in the model changes."""
