/* Rows are read whole, and the length is exact, while writers lap each other. */
#define CAPACITY 1
#include "rings.h"

PROCESS(writer) { return add(&rings[ME]), NULL; }
PROCESS(clearer) { return ring_clear(&rings[ME]), NULL; }

void reading(void) {
    open_rings(false);
    run(writer, writer, row_reader);
    assert_length_is_exact();
}

void clearing(void) {
    open_rings(false);
    run(writer, writer, clearer);
    assert_length_is_exact();
}
