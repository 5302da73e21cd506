"""A format only lists its arrays, as the parts of a `Listing`; `listing` knows which one a path is.

It opens no array that `keys=` leaves out, and no file of an episode that was not chosen. An array
that cannot be read gets an `Entry` with a problem, which matters only if that array is needed.
"""
