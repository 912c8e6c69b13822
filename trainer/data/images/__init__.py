"""Reads folders of images. `image_folders.py` is the entry point."""
