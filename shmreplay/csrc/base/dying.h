/* Removing a name when a signal is about to end the process, which runs no exit hooks.
 *
 * The handler is in C, so it acts at once in any thread, and Python still sees the default action.
 * It is set only for signals that have that action, and the process dies of the signal as before.
 */
#pragma once

enum removal { NEVER, IF_A_COPY /* of a file, and unchanged */, ALWAYS };

/* `lock_fd` holds a handle's locks on a segment, which goes only if nobody else has it. */
void remove_on_dying(int lock_fd, enum removal when);
