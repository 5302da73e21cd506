/* The change log: which slots have changed other than by a new row at the cursor. Selections read
 * it, and whoever makes a change enters it afterwards. Nobody waits, and an entry is only a hint of
 * where to look, so a reader that has missed some looks everywhere.
 *
 * Each reader asks for entries up to one lap beyond its place. Past the furthest such request every
 * reader has missed some anyway, so nothing is entered: without readers, the log costs nothing. */
#pragma once

#include "ring/ring.h"

/* Call these after the change, or at least after the locked instruction that began it. */
void changes_enter(const struct ring *ring, const i64 *ids, size_t n, u32 kind);
static inline bool changes_are_wanted(const struct ring *ring) {
    i64 end = atomic_load(&ring->head->changes_end); /* first: see changes_move_on */
    return end < atomic_load(&ring->head->changes_wanted);
}
/* `kind` is 0 or ONLY_PRIORITY. Negative ids are passed over. */
static inline void changes_note(const struct ring *ring, const i64 *ids, size_t n, u32 kind) {
    if (changes_are_wanted(ring)) changes_enter(ring, ids, n, kind);
}

/* For readers. These are false if entries from `place` on may have been missed. */
bool changes_read(const struct ring *ring, i64 place, u32 *entry); /* a slot, with its kind */
bool changes_move_on(const struct ring *ring, i64 place, i64 new_place);
