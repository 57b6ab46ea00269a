"""Scripts and plug-ins to copy. They use public names only."""
