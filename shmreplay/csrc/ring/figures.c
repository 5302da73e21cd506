#include "ring/figures.h"

#include <math.h>

/* In fixed point, since a float would never recover from one NaN or one huge return. */
void figures_note_episode(const struct ring *ring, u64 length, double total) {
    struct ended *ended = &ring->head->ended;
    atomic_fetch_add(&ended->begun, 1);
    if (fabs(total) < LARGEST_RETURN) {
        i64 whole = (i64)total;
        atomic_fetch_add(&ended->returns, (u64)whole);
        atomic_fetch_add(&ended->fractions, (u64)(i64)((total - (double)whole) * FRACTIONS));
    } else {
        atomic_fetch_add(&ended->beyond_range, 1);
    }
    atomic_fetch_add(&ended->steps, length);
    atomic_fetch_add(&ended->episodes, 1);
}

/* So many `rows` count, each with the mean age of these ids. */
void figures_note_ages(const struct ring *ring, u64 rows, const i64 *ids, size_t n) {
    u64 sum = 0;
    for (size_t i = 0; i < n; i++) sum += (u64)ids[i];
    sum = n * ((u64)load_relaxed(&ring->head->cursor) - 1) - sum;
    atomic_fetch_add(&ring->head->sampled_ages, rows == n || !n ? sum : sum / n * rows);
}
