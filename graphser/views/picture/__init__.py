"""The parts of `plot`: what the boxes say, where they lie, and how they are drawn."""
