"""The commands. Private: the command line itself is the public interface."""
