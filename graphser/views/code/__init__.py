"""The parts of `to_python`.

Each constructor that is written is also tried out. Where its result, the draft, differs from the saved
node, a statement follows that closes the gap. The text itself is never run.
"""
