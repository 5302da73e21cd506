"""`describe`: figures for everything that is stored.

It goes through the rows a few megabytes at a time, and holds no writer up. So beside writers the
figures are of rows that were each stored at some time during the call.
"""
