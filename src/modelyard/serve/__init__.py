"""`modelyard serve`: a predictor behind an HTTP server."""
