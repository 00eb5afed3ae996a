"""Changes made to a live model on its way back in."""
