"""What is to be learned: a `Task`, its data sets, its loss and its metrics. Private."""
