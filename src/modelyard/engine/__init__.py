"""The Task protocol and the one loop that runs every task. Private."""
