"""Tasks on Hugging Face models, and their export. docs/pretrained.md has the methods. Private."""
