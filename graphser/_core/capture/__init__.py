"""Turns live objects into a `Graph`. No constructor runs, and nothing in the model changes.

`walker` leads a save. `watching` and `recording` note constructor calls as they happen, long before it.
"""
