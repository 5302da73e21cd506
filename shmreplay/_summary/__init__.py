"""Figures for everything that is stored, and for what has happened lately.

`describe` goes through the rows a few megabytes at a time, and holds no writer up. So beside
writers its figures are of rows that were each stored at some time during the call.
"""
