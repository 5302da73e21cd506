"""A ring of rows: where each field lies, and reading and writing rows by id.

A row is read whole or not at all, and a refused write changes nothing. Nothing here draws at
random or knows of files.
"""
