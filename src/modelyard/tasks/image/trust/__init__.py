"""What makes a classifier trustworthy: the audit of its data, calibration and unknown images."""
