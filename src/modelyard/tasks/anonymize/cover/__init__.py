"""The anonymiser: finds people in photos and video, and covers them."""
