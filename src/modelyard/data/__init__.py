"""Sources of samples, their order, decoding, the cache and the loader. Private."""
