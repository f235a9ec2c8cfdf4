"""Other trainers' configs, translated to ours. Private."""
