"""Running a function in supervised processes. It knows nothing of what the function does.

The **owner** is the process that made the `Collectors`. A **worker** is one of its places, with an
index, and a **life** is one process in that place. Each life leads a process group, so a terminal's
Ctrl-C reaches only the owner, and whatever a life started can be ended with it.
"""
