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
/* From a reference that was read whole some time ago. False unless its row still has it. */
bool unpack_later(struct unpacker *unpacker, size_t offset, struct reference reference,
                  enum type stored, enum type type, char *to);
