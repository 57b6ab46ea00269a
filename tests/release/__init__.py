"""Today's code against what a release wrote and did. README.md describes the parts."""

from pathlib import Path

RECORDED = Path(__file__).parent / "0.1.0"
