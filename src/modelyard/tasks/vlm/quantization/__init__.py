"""A frozen base whose linear layers are held in 4 or 8 bits."""
