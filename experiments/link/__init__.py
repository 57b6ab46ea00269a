"""Time to an accuracy on a link of limited rate."""
