/* Removing automatic names when a signal is about to end the process, which runs no exit hooks.
 *
 * The handler is in C, so it acts at once in any thread, and Python still sees the default action.
 * It is set only for signals that have that action, and the process dies of the signal as before.
 */
#pragma once

#include <stdbool.h>

/* `lock_fd` holds a handle's locks on a segment whose name is never used again. */
void remove_on_dying(int lock_fd, bool wanted);
