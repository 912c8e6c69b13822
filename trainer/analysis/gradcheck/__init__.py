"""Compares implemented derivatives with finite differences, and names the layer at fault."""
