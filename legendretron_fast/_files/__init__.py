"""Reading data files, and writing any file whole. See docs/training.md."""
