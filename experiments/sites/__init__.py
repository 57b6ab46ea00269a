"""Measures `fedsketch serve` and `fedsketch join`: over slow links, against the local engine, and under faults."""
