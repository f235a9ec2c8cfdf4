"""Reading config files and overrides into typed models. Private."""
