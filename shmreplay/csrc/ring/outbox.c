#include "ring/outbox.h"

#include "ring/head.h"
#include "ring/stored.h"
#include "ring/write.h"

static bool has_row(const struct ring *ring, u64 slot, i64 id, u64 *stamp) {
    return ring_id_at(ring, slot, 0, stamp) == id && is_readable(*stamp);
}

static u64 next_slot(const struct ring *ring, u64 slot) {
    return slot + 1 < ring->capacity ? slot + 1 : 0;
}

void outbox_measure(const struct ring *ring, struct parcel *parcel, size_t most_bytes) {
    i64 id = parcel->start;
    for (u64 slot = slot_of(ring, id);
         id < parcel->end && parcel->rows * ring->stride + parcel->value_bytes < most_bytes;
         id++, slot = next_slot(ring, slot)) {
        prefetch_head(ring, slot + HEADS_AHEAD);
        u64 stamp;
        if (!has_row(ring, slot, id, &stamp)) {
            if (row_was_removed(row_at(ring, slot), stamp, id)) continue;
            break;
        }
        parcel->rows++;
        for (u32 field = 0; field < ring->stored.fields; field++) {
            struct reference reference = references_at(ring, slot)[field];
            i64 bytes = store_copy(store_of(ring, field), reference, NULL, reference.length);
            parcel->value_bytes += bytes > 0 ? (size_t)bytes : 0;
        }
    }
    parcel->end = id;
}

bool outbox_copy(const struct ring *ring, struct parcel parcel, char *to, char *values) {
    size_t rows = 0, at = 0;
    u64 slot = slot_of(ring, parcel.start);
    for (i64 id = parcel.start; id < parcel.end && rows < parcel.rows;
         id++, slot = next_slot(ring, slot)) {
        u64 stamp;
        if (!has_row(ring, slot, id, &stamp)) continue;
        memcpy(to, (const char *)row_at(ring, slot), ring->stride);
        u32 leaf_value = ring->tree.leaves ? (u32)load_relaxed(&ring->tree.leaves[slot]) : 0;
        *(struct sent_row *)to = (struct sent_row){leaf_value, !!(stamp & COUNTED), id};
        for (u32 field = 0; field < ring->stored.fields; field++) {
            struct reference own = references_at(ring, slot)[field];
            i64 bytes =
                store_copy(store_of(ring, field), own, values + at, parcel.value_bytes - at);
            if (bytes < 0) return false;
            ((struct sent_reference *)(to + ring->stored.references_at))[field] =
                (struct sent_reference){at, own.lz4, own.length, (u32)bytes};
            at += (size_t)bytes;
        }
        to += ring->stride, rows++;
    }
    return rows == parcel.rows;
}

bool outbox_give_up(struct ring *ring, i64 id) {
    u64 slot = slot_of(ring, id), stamp;
    if (has_row(ring, slot, id, &stamp) || is_taken(stamp)) return false;
    ring_begin(ring);
    bool claimed = ring_claim_stamp(ring, row_at(ring, slot), stamp, WRITING);
    if (claimed) {
        stored_free(ring, slot);
        ring_erase_as(ring, ring->seats->mine, slot, id, REMOVED);
    }
    ring_end(ring);
    return claimed;
}
