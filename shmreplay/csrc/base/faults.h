/* FAULT marks each step of a protocol. The tests build a core in which a process can be told to
 * kill or stop itself at one (tests/faults/faults.c); in the real build they are nothing. */
#pragma once

#ifdef SHMREPLAY_FAULTS
void fault_point(const char *name);
#define FAULT(name) fault_point(name)
#else
#define FAULT(name) ((void)0)
#endif
