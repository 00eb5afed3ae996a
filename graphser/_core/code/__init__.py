"""Reads a class's constructor without running it, to tell whether and how its code has changed.

It reads the bytecode in memory, not the source: people edit a file while the job that imported it runs.
"""
