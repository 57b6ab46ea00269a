"""The commands of `fedsketch`, a module each, whose `main` takes the parsed flags. Private."""
