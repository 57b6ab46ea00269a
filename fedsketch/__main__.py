"""`python -m fedsketch` is the `fedsketch` command."""

import sys

from fedsketch.cli import main

sys.exit(main())
