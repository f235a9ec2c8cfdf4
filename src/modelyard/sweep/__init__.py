"""`modelyard sweep`: many runs of one config, with other values for some keys."""
