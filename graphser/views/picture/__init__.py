"""The parts of `plot`. A graph becomes boxes within boxes, these get places, and matplotlib draws them.

- boxes.py chooses the modules to show, and arranges them as frames, stacks, trees and flows.
- captions.py writes what a module's box says.
- layout.py gives each box a size and a place.
- drawing.py draws them.
"""
