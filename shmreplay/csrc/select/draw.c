#include "select/draw.h"

#include <float.h>

#include "read/sample.h"

enum { SPARE_FAILURES = 64 };

bool draw_open(struct draw *draw) {
    struct request *request = draw->request;
    draw->avoid = (struct set){.limit = 2 * request->n + SPARE_FAILURES};
    draw->unfilled = request->n;
    for (size_t i = 0; !request->anew && i < request->n; i++) {
        if (request->ids[i] < 0) continue;
        draw->unfilled--;
        if (!request->replace) set_add(&draw->avoid, (u64)request->ids[i]);
    }
    draw->wanted = malloc(request->n * sizeof(i64) + draw->unfilled * sizeof(struct choice) + 1);
    if (draw->wanted) draw->choices = (struct choice *)(draw->wanted + request->n);
    return draw->wanted && (request->replace || draw->unfilled == request->n || draw->avoid.table);
}

void draw_close(struct draw *draw) { free(draw->wanted), set_free(&draw->avoid); }

bool draw_choose(struct draw *draw) {
    struct request *request = draw->request;
    struct selection *selection = draw->selection;
    if (!draw->unfilled || !selection_is_current(selection) ||
        draw->avoid.count + draw->unfilled > draw->avoid.limit)
        return false;
    struct plan starts = plan_of_starts(request->plan, request->least_gap);
    int window = selection_windows(selection, &starts);
    if (window < 0) return false;
    draw->chosen = choose_members(&selection->members, window, &draw->avoid, !request->replace,
                                  &request->random, draw->unfilled, draw->choices);
    const struct seen *seen = &selection->seen;
    for (size_t i = 0; selection->rule.asks && i < draw->chosen; i++) {
        draw->choices[i].mark = seen->slots[draw->choices[i].slot].mark;
        draw->is_too_light |= draw->choices[i].mass == FLT_MIN && selection->rule.weight >= 0;
    }
    draw->is_exhausted = !draw->chosen;
    return draw->chosen && !draw->is_too_light && !seen->is_short_of_memory;
}

/* A count only rises. So if it is still the one that was judged, that is the row that was read. */
static bool is_as_judged(const struct draw *draw, const struct choice *choice) {
    const struct ring *ring = draw->ring;
    return !draw->asks ||
           has_version(choice->mark, load_acquire(&row_at(ring, choice->slot)->stamp));
}

bool draw_read(struct draw *draw) {
    struct request *request = draw->request;
    for (size_t i = 0, next = 0; i < request->n; i++) {
        bool is_wanted = (request->anew || request->ids[i] < 0) && next < draw->chosen;
        draw->wanted[i] = is_wanted ? draw->choices[next++].id : -1;
    }
    if (sample_read(draw->ring, request, draw->wanted, false) < 0) return false;
    request->anew = false;
    const struct choice *choice = draw->choices;
    for (size_t i = 0; i < request->n; i++) {
        if (draw->wanted[i] < 0) continue;
        if (request->ids[i] >= 0 && is_as_judged(draw, choice)) {
            request->probabilities[i] = choice->probability;
            draw->corrections[i] = choice->correction;
            draw->unfilled--;
        } else {
            request->ids[i] = -1, request->raced = true;
            if (!set_add(&draw->avoid, (u64)choice->id) && !draw->avoid.table) return false;
        }
        choice++;
    }
    return true;
}
