#include "ring/stored.h"

#include "base/faults.h"

static void free_field(struct ring *ring, u64 slot, u32 field) {
    struct reference *reference = &references_at(ring, slot)[field];
    store_pass(store_of(ring, field), reference->first, mark_of_row(slot, reference->version), 0);
    atomic_thread_fence(memory_order_release); /* or an audit could free those extents first */
    *reference = (struct reference){0};
}

/* The row names a version before any extent does, or an audit would take that extent for unowned.
 */
void stored_adopt(struct ring *ring, u64 slot, struct reference *staged) {
    u64 stamp = load_relaxed(&row_at(ring, slot)->stamp);
    u32 version = (u32)(stamp >> COUNT_SHIFT);
    for (u32 field = 0; field < ring->stored.fields; field++) {
        if (!staged[field].version && state_of(stamp) == UPDATING) continue;
        free_field(ring, slot, field);
        staged[field].version = version;
        references_at(ring, slot)[field] = staged[field];
        FAULT("store: reference written");
        store_pass(store_of(ring, field), staged[field].first, mark_of_seat(ring->seats),
                   mark_of_row(slot, version));
        staged[field] = (struct reference){0};
    }
}

void stored_free(struct ring *ring, u64 slot) {
    for (u32 field = 0; field < ring->stored.fields; field++) free_field(ring, slot, field);
}

void stored_discard(struct ring *ring, struct reference *staged, size_t rows) {
    for (size_t row = 0; row < rows; row++)
        for (u32 field = 0; field < ring->stored.fields; field++)
            store_pass(store_of(ring, field), staged++->first, mark_of_seat(ring->seats), 0);
}

u64 stored_room(const struct ring *ring, u64 slot, const struct store *store) {
    u64 room = 0;
    for (u32 field = 0; field < ring->stored.fields; field++) {
        if (store_of(ring, field) != store) continue;
        struct reference reference = references_at(ring, slot)[field];
        i64 bytes = store_copy(store_of(ring, field), reference, NULL, reference.length);
        if (bytes > 0) room += (u64)bytes + MOST_WASTED;
    }
    return room;
}

void stored_forget(struct ring *ring, u64 slot) {
    atomic_thread_fence(memory_order_release); /* as after a claim of our own */
    memset(references_at(ring, slot), 0, ring->stored.fields * sizeof(struct reference));
}

void stored_mend(struct ring *ring, struct seat *seat) {
    if (!ring->stored.fields || load_relaxed(&seat->busy) % DEFERRING == 0) return;
    count_up(&seat->mends, 1);
    FAULT("recover: marks voided");
    for (int kind = 0; kind < STORES; kind++) store_audit_later(&ring->stored.in[kind]);
}

const char *stored_check(struct ring *ring, i64 *slot) {
    i64 unaccounted = 0;
    for (*slot = 0; ring->stored.fields && (u64)*slot < ring->capacity; ++*slot) {
        for (u32 field = 0; field < ring->stored.fields; field++) {
            struct reference reference = references_at(ring, (u64)*slot)[field];
            i64 bytes = store_copy(store_of(ring, field), reference, NULL, reference.length);
            if (bytes < 0 || (!reference.lz4 && bytes != reference.length))
                return "a stored value's extents are its own";
            unaccounted -= bytes;
        }
    }
    *slot = -1;
    bool hides_room = false;
    ring_begin(ring);
    for (int kind = 0; ring->stored.fields && kind < STORES; kind++) {
        i64 bytes = store_census(&ring->stored.in[kind]);
        hides_room |= bytes < 0, unaccounted += bytes;
    }
    ring_end(ring);
    return hides_room || unaccounted ? "every extent is in a value, or can be found free" : NULL;
}
