#include "read/unpack.h"

#include "store/lz4.h"

enum { MOST_REMEMBERED = 1 << 16, FETCHED_AHEAD = 512 };

bool unpacker_close(struct unpacker *unpacker) {
    if (unpacker->scratch || unpacker->unpacked) free(unpacker->scratch), free(unpacker->unpacked);
    return !unpacker->no_memory;
}

static struct store *store_for(const struct unpacker *unpacker, size_t offset) {
    return store_of(unpacker->ring, field_at(unpacker->ring, offset));
}

void unpack_soon(const struct unpacker *unpacker, size_t offset, struct reference reference) {
    const char *first = store_at(store_for(unpacker, offset), reference.first);
    for (size_t at = 0; first && at < FETCHED_AHEAD; at += 64) prefetch_to_read(first + at);
}

static bool make_scratch(struct unpacker *unpacker, size_t bytes) {
    if (bytes <= unpacker->room) return true;
    free(unpacker->scratch);
    unpacker->room = (unpacker->scratch = malloc(bytes)) ? bytes : 0;
    return !(unpacker->no_memory |= !unpacker->scratch);
}

/* The codec gets a private copy, since it may trust that its input stands still. */
static bool decode(struct unpacker *unpacker, struct store *store, struct reference reference,
                   enum type stored, enum type type, char *to) {
    size_t room = ((size_t)reference.length + 7) / 8 * 8, packed_room = reference.lz4 ? room : 0;
    if (!make_scratch(unpacker, packed_room + (stored == type ? 0 : room))) return false;
    char *narrow = stored == type ? to : unpacker->scratch + packed_room;
    i64 bytes =
        store_copy(store, reference, reference.lz4 ? unpacker->scratch : narrow, reference.length);
    if (reference.lz4 ? bytes <= 0 || !lz4_is_loaded() ||
                            !lz4_unpack(unpacker->scratch, (size_t)bytes, narrow, reference.length)
                      : bytes != reference.length)
        return false;
    if (narrow != to) cast(to, type, narrow, stored, reference.length / type_size(stored));
    return true;
}

static bool make_table(struct unpacker *unpacker) {
    while (unpacker->mask < 2 * unpacker->values && unpacker->mask < MOST_REMEMBERED - 1)
        unpacker->mask = 2 * unpacker->mask + 1;
    unpacker->unpacked = calloc(unpacker->mask + 1, sizeof *unpacker->unpacked);
    return !(unpacker->no_memory |= !unpacker->unpacked);
}

bool unpack(struct unpacker *unpacker, const struct output *output, const char *from, char *to) {
    struct reference reference;
    memcpy(&reference, from, sizeof reference);
    atomic_signal_fence(memory_order_seq_cst); /* or the compiler might read the row again */
    size_t bytes = output->count * type_size(output->type);
    if (!reference.length) return memset(to, 0, bytes); /* an opening row has only its frames */
    if (reference.length != output->count * type_size(output->stored) ||
        (!unpacker->unpacked && !make_table(unpacker)))
        return false;
    struct unpacked *earlier =
        &unpacker->unpacked[(uintptr_t)from * 0x9e3779b97f4a7c15 >> 40 & unpacker->mask];
    if (earlier->reference == from && earlier->version == reference.version &&
        earlier->round == unpacker->round && earlier->type == output->type)
        return memcpy(to, earlier->value, bytes);
    if (!decode(unpacker, store_for(unpacker, output->offset), reference, output->stored,
                output->type, to))
        return false;
    *earlier = (struct unpacked){from, to, reference.version, unpacker->round, output->type};
    return true;
}

struct reference noted_reference(const struct ring *ring, size_t offset, struct reference note) {
    struct reference reference = {0};
    if (note.first < ring->capacity)
        memcpy(&reference, (const char *)row_at(ring, note.first) + offset, sizeof reference);
    atomic_signal_fence(memory_order_seq_cst); /* or the compiler might read the row again */
    return reference;
}

/* A queue's row is whole once it is in the order, though its producer may still have the slot. */
bool unpack_later(struct unpacker *unpacker, size_t offset, struct reference note, enum type stored,
                  enum type type, char *to) {
    if (note.first >= unpacker->ring->capacity) return false;
    const struct row *row = row_at(unpacker->ring, note.first);
    u64 stamp = load_acquire(&row->stamp);
    struct reference reference = noted_reference(unpacker->ring, offset, note);
    return (is_readable(stamp) || (u32)(stamp >> COUNT_SHIFT) == note.version) &&
           reference.version == note.version && reference.length == note.length &&
           decode(unpacker, store_for(unpacker, offset), reference, stored, type, to) &&
           row_unchanged(row, stamp);
}
