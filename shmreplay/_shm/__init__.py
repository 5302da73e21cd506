"""Named shared memory: making a segment, attaching to it, waiting on it, and removing it.

It knows nothing of what a segment's body holds; a `Blueprint` says that. A process may be killed
at any line here, and the others carry on.
"""
