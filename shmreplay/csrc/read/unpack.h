/* Copying values out of the stores. Windows share most of their frames, so one call decodes each
 * frame once, and copies it from there. */
#pragma once

#include "walk/window.h"

/* What one call keeps. */
struct unpacker {
    const struct ring *ring;
    size_t values; /* that it expects */
    struct unpacked {
        const char *reference, *value;
        u32 version, round;
        enum type type;
    } *unpacked; /* by a hash of the reference's address, with no search */
    size_t mask;
    u32 round;
    char *scratch;
    size_t room;
    bool no_memory;
};

static inline void unpacker_open(struct unpacker *unpacker, const struct ring *ring,
                                 size_t values) {
    *unpacker = (struct unpacker){.ring = ring, .values = values};
}
bool unpacker_close(struct unpacker *unpacker); /* false if memory ran out meanwhile */
/* When some of what it has unpacked is not kept. */
static inline void unpacker_forget(struct unpacker *unpacker) { unpacker->round++; }

/* `offset` is the reference's in a row. */
void unpack_soon(const struct unpacker *unpacker, size_t offset, struct reference reference);
/* From the reference at this address in a row. False if the value has gone. If true it may have
 * too, so the caller validates its row. */
bool unpack(struct unpacker *unpacker, const struct output *output, const char *from, char *to);

/* Copies a reference out of a row, with that row's slot for its `first`. The value's place would
 * not do: a row in another slot may get it, with the same length and version. */
static inline void note_for_later(const struct ring *ring, const char *from, char *to) {
    struct reference note;
    memcpy(&note, from, sizeof note);
    note.first = (u64)(from - (const char *)row_at(ring, 0)) / ring->stride;
    memcpy(to, &note, sizeof note);
}
/* What the note's slot has now, if it names one. */
struct reference noted_reference(const struct ring *ring, size_t offset, struct reference note);
/* From a note that was made of a whole row some time ago. False unless the row still has it. */
bool unpack_later(struct unpacker *unpacker, size_t offset, struct reference note, enum type stored,
                  enum type type, char *to);
