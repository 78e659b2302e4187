"""Readers that list the images of a directory, a table or shards, with their annotations."""
