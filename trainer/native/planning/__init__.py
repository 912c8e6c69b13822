"""Turns a graph into the instructions of a program, and places its buffers in memory."""
