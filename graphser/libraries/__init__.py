"""What is known of other libraries, as rules written with `graphser.rules`.

The module named after a package is imported when one of that package's classes is first met.
"""
