"""Ways to look at a graph. None of them imports what a file names."""
