"""The round: its two sides, their messages, who takes part, and checkpoints. Private."""
