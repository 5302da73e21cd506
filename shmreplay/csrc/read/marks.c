#include "read/marks.h"

#include <stdlib.h>
#include <string.h>

#include "base/random.h"

enum { POLLED = 128 };

static bool make_room(struct marks *marks) {
    size_t n = marks->end - marks->start, room = n + n / 2 + 64;
    if (marks->start) {
        memmove(marks->ids, marks->ids + marks->start, n * sizeof(i64));
        memmove(marks->indices, marks->indices + marks->start, n * sizeof(u32));
        marks->start = 0, marks->end = n;
    }
    if (room <= marks->room) return true;
    i64 *ids = realloc(marks->ids, room * sizeof(i64));
    if (ids) marks->ids = ids;
    u32 *indices = realloc(marks->indices, room * sizeof(u32));
    if (indices) marks->indices = indices;
    if (ids && indices) marks->room = room;
    return ids && indices;
}

bool marks_add(struct marks *marks, i64 id, u32 index) {
    if (marks->end == marks->room && !make_room(marks)) return false;
    marks->ids[marks->end] = id;
    marks->indices[marks->end++] = index;
    return true;
}

void marks_drop_before(struct marks *marks, i64 id) {
    while (marks->start < marks->end && marks->ids[marks->start] < id) marks->start++;
}

size_t marks_estimate(const struct marks *marks, u32 gap, u64 *random) {
    size_t n = marks->end - marks->start, reaching = 0;
    for (size_t i = 0; n && i < POLLED; i++)
        reaching += mark_reaches(marks->indices[marks->start + random_below(random, n)], gap);
    return reaching * n * MARK_SPACING / POLLED;
}

void marks_free(struct marks *marks) {
    free(marks->ids);
    free(marks->indices);
}
