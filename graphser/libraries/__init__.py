"""What is known of other libraries.

The module named after a package holds its rules (see `rules`), and is imported when one of the
package's classes is first met. `trusted` lists the names that need no `trust=`.
"""
