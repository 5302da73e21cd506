"""Running a function in supervised processes. It knows nothing of what the function does.

The **owner** is the process that made the `Collectors`. A **worker** is one of its places, with an
index, and a **life** is one process in that place. A thread of the owner's, the **supervisor**,
decides when lives start and end, and its **crew** sees to that. On one machine the crew has a
process between the two, the **nursery**: it is every life's parent, and ends them all if the owner
dies. Each life leads a process group, so whatever it started can be ended with it, and none has a
terminal.
"""
