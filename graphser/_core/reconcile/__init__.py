"""Reconciles a file with constructors."""
