/* Ring's `update`: a write to rows that are stored. It goes row by row, so that a reader never
 * finds much of the ring unreadable, and comes back for the rows that were taken. */
#include "python/exports.h"

#include "python/write_rows.h"
#include "base/linux.h"
#include "ring/changes.h"

enum { PUT_OFF_BITS = 1 << 15, AHEAD = 16, PAUSE = 3 * MILLISECOND };

/* Its pass's `ids` become -1 as they are dealt with, and `done` counts the rows that changed. */
struct update {
    struct pass pass;
    bool openings_too;
};

/* 0 for a row that is passed over. */
static u64 stamp_to_update(const struct ring *ring, const struct update *update, i64 id) {
    u64 stamp;
    bool is_stored = id >= 0 && ring_id_at(ring, slot_of(ring, id), ring_floor(ring), &stamp) == id;
    return is_stored && (stamp & COUNTED || update->openings_too) ? stamp : 0;
}

enum outcome { CHANGED, PASSED_OVER, TAKEN, NO_ROOM };

static enum outcome update_row(struct write *write, size_t row, struct shortage *shortage) {
    Ring *self = write->ring;
    struct ring *ring = &self->ring;
    const struct update *update = (struct update *)write->first;
    const struct values *values = update->pass.values;
    i64 id = update->pass.ids[row];
    u64 stamp = stamp_to_update(ring, update, id);
    if (!stamp) return PASSED_OVER;
    if (is_taken(stamp) && !seat_recover(ring->seats, seat_of(stamp))) return TAKEN;
    struct reference room[ring->stored.fields + 1], *staged = write->staging ? room : NULL;
    if (staged && !stage_rows(write->staging, values, row, 1, staged, id, shortage)) return NO_ROOM;
    struct claim claim;
    if (!ring_claim_stored(ring, id, &claim)) {
        if (staged) stored_discard(ring, staged, 1);
        return stamp_to_update(ring, update, id) ? TAKEN : PASSED_OVER;
    }
    copy_in(self, values, row, staged, &claim, 1);
    ring_commit_stamp(ring, claim.slot);
    changes_note(ring, &id, 1, 0);
    return CHANGED;
}

/* Once an id is put off, so are its repeats, or an earlier value would come after a later one. A
 * bit stands for many ids, which only puts off a few more. */
static bool update_on(struct write *write, struct shortage *shortage) {
    Ring *self = write->ring;
    struct pass *pass = write->first;
    u64 put_off[PUT_OFF_BITS / 64];
    bool is_done = true;
    ring_begin(&self->ring);
    for (size_t row = 0; row < pass->n; row++) {
        u64 bit = (u64)pass->ids[row] % PUT_OFF_BITS;
        if (pass->ids[row] < 0 || (!is_done && put_off[bit / 64] >> bit % 64 & 1)) continue;
        enum outcome outcome = self->base.closing ? NO_ROOM : update_row(write, row, shortage);
        pass->done += outcome == CHANGED;
        if (outcome < TAKEN) {
            pass->ids[row] = -1;
            continue;
        }
        if (is_done) memset(put_off, 0, sizeof put_off);
        is_done = false, put_off[bit / 64] |= (u64)1 << bit % 64;
        if (outcome == NO_ROOM) break;
    }
    ring_end(&self->ring);
    return is_done;
}

/* Returns whether a row is taken. Notes the room of the largest, if there is a `staging`. */
static bool look_ahead(const struct ring *ring, const struct update *update,
                       struct staging *staging) {
    const i64 *ids = update->pass.ids;
    bool any_is_taken = false;
    for (size_t row = 0; row < update->pass.n; row++) {
        if (row + AHEAD < update->pass.n)
            prefetch_to_write(row_at(ring, slot_of(ring, ids[row + AHEAD])));
        u64 stamp = stamp_to_update(ring, update, ids[row]);
        any_is_taken |= is_taken(stamp);
        for (int kind = 0; stamp && staging && kind < STORES; kind++) {
            u64 room = stored_room(ring, slot_of(ring, ids[row]), &ring->stored.in[kind]);
            staging->replaced[kind] = Py_MAX(staging->replaced[kind], room);
        }
    }
    return any_is_taken;
}

static PyObject *update_rows(Ring *self, struct update *update, bool insists, PyObject *timeout) {
    struct write write = write_of(self, timeout, 0, &update->pass);
    struct staging staging;
    write.is_all_or_nothing = true, write.advance = update_on;
    if (self->ring.stored.fields && update->pass.values->form->stored_fields)
        staging_begin(write.staging = &staging, self);
    if (look_ahead(&self->ring, update, write.staging) && !insists) Py_RETURN_NONE;
    bool done = write.staging
                    ? write_with_stores(write)
                    : update_on(&write, &(struct shortage){0}) || write_patiently(write, false);
    note_stored(update->pass.done);
    return done ? PyLong_FromSize_t(update->pass.done) : NULL;
}

/* Rows that are rewritten without a break could never be copied whole. A request costs each handle
 * one pause, so a reader that stops or dies holds nobody up. */
PyObject *py_ask_for_a_pause(Ring *self, PyObject *unused) {
    if (!is_open(&self->base)) return NULL;
    atomic_fetch_add(&self->ring.head->pauses, 1);
    Py_RETURN_NONE;
}

static bool pause_if_asked(Ring *self) {
    u32 pauses = load_relaxed(&self->ring.head->pauses);
    if (pauses == self->pauses) return true;
    self->pauses = pauses;
    PyThreadState *state = leave_gil(&self->base, LONG_COPY);
    clock_sleep(PAUSE);
    reenter(&self->base, state);
    return seated(&self->base);
}

PyObject *py_expect_new_rewards(Ring *self, PyObject *unused) {
    if (!may_write(&self->base)) return NULL;
    if (!atomic_load(&self->ring.head->rewards_change))
        atomic_store(&self->ring.head->rewards_change, 1);
    Py_RETURN_NONE;
}

PyObject *py_update(Ring *self, PyObject *args) {
    PyObject *form, *positional, *named, *ids, *timeout;
    int openings_too, insists;
    if (!PyArg_ParseTuple(args, "OOOOppO", &form, &positional, &named, &ids, &openings_too,
                          &insists, &timeout) ||
        !form_suits(self, form))
        return NULL;
    struct values values;
    struct source sources[((Form *)form)->columns];
    if (!values_take_call(&values, (Form *)form, positional, named, true, sources))
        return unusual();
    npy_intp rows = -1;
    struct update update = {{&values, .n = (size_t)values.rows}, openings_too};
    update.pass.ids = array_data(ids, NPY_INT64, &rows, true);
    bool ready =
        update.pass.ids && rows == values.rows && may_write(&self->base) && pause_if_asked(self);
    PyObject *result = ready ? update_rows(self, &update, insists, timeout) : unusual();
    values_release(&values);
    return result;
}
