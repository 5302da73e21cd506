/* An outbox's rows are copied without validation, so a row that seems to be there must be whole. */
#define CAPACITY 1
#include "rings.h"

#include "ring/outbox.c"

static struct gate gate;

PROCESS(writer) { return add(&rings[ME]), NULL; }

/* As py_pack, in python/py_parcels.c, but for the copy: GenMC cannot move a head as words. */
PROCESS(forwarder) {
    struct parcel parcel = {1, 2};
    outbox_measure(&rings[ME], &parcel, 1000);
    if (parcel.end == 1) return NULL;
    u64 stamp;
    assert(parcel.rows == 1 && has_row(&rings[ME], 0, 1, &stamp));
    assert(tag_or_zero(&slots[0].value) == tag_of(1));
    return NULL;
}

static void open_outbox(void) {
    open_rings(false);
    for (int i = 0; i < HANDLES; i++) rings[i].gate = &gate;
}

void after_a_row(void) {
    open_outbox();
    add(rings), gate.sent = 1;
    run(writer, forwarder, NULL);
}

void after_an_id_that_was_given_up(void) {
    open_outbox();
    head.cursor = 1, outbox_give_up(rings, 0), gate.sent = 1;
    run(writer, forwarder, NULL);
}
