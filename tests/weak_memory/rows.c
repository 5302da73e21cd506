/* Rows are read whole, and the length is exact, while writers lap each other. */
#define CAPACITY 1
#include "rings.h"

PROCESS(writer) { return add(&rings[ME]), NULL; }
PROCESS(clearer) { return ring_clear(&rings[ME]), NULL; }

PROCESS(reader) {
    u64 tag;
    i64 id = read_slot(&rings[ME], 0, &tag);
    assert(id < 0 || tag == tag_of(id));
    return NULL;
}

void reading(void) {
    open_rings(false);
    run(writer, writer, reader);
    assert_length_is_exact();
}

void clearing(void) {
    open_rings(false);
    run(writer, writer, clearer);
    assert_length_is_exact();
}
