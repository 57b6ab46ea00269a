"""From settings to the parts of a run: the defaults, and the code that builds it. Private."""
