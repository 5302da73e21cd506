/* The rows may change while they are copied; the caller validates after. */
#include "read/copy.h"

static inline char *copy_rows(const struct output *output, char *to, const struct visit *rows,
                              size_t n) {
    size_t bytes = output->count * type_size(output->type);
    for (size_t i = 0; i < n; i++, to += bytes) {
        const char *from = (const char *)rows[i].row + output->offset;
        if (output->stored == output->type) copy_bytes(to, from, bytes);
        else cast(to, output->type, from, output->stored, output->count);
    }
    return to;
}

/* The newest of the stack of rows that starts here. */
static inline char *copy_frames(const struct plan *plan, const struct output *output, char *to,
                                const struct visit *stack) {
    return copy_rows(output, to, stack + plan->stack - output->frames, output->frames);
}

static bool is_truncated(const struct plan *plan, const struct walk *walk, u32 t) {
    const struct visit *visit = &walk->path[plan->stack + t];
    const struct step *step = (const struct step *)visit->row;
    bool is_last = t + 1 == walk->end ? walk->ended : !(visit[1].stamp & COUNTED);
    return step->truncated || (is_last && !step->terminated);
}

static void copy_timeline(const struct plan *plan, const struct output *output, char *to,
                          const struct walk *walk) {
    if (!is_stream(plan)) {
        size_t length = plan->burn_in + plan->steps, bytes = output->bytes / length;
        int padding = output->role == STEP_ID ? -1 : 0;
        memset(to, padding, walk->begin * bytes);
        memset(to + walk->end * bytes, padding, (length - walk->end) * bytes);
        to += walk->begin * bytes;
    }
    for (u32 t = walk->begin; t < walk->end; t++) {
        const struct visit *visit = &walk->path[plan->stack + t];
        if (is_stream(plan) && !(visit->stamp & COUNTED)) continue;
        switch (output->role) {
        case BEFORE: to = copy_frames(plan, output, to, &walk->path[t]); break;
        case AFTER: to = copy_frames(plan, output, to, &walk->path[t + 1]); break;
        case MASK: *to++ = 1; break;
        case TRUNCATED: *to++ = is_truncated(plan, walk, t); break;
        case IS_FIRST: *to++ = !((const struct step *)visit->row)->index; break;
        case STEP_ID: *(i64 *)to = load_relaxed(&visit->row->id), to += sizeof(i64); break;
        default: to = copy_rows(output, to, visit, 1);
        }
    }
}

static void sum_rewards(const struct plan *plan, const struct output *output, float *to,
                        const struct walk *walk) {
    const struct visit *steps = walk->path + plan->stack;
    for (size_t entry = 0; entry < output->count; entry++) {
        double sum = 0, discount = 1;
        for (u32 t = walk->begin; t < walk->end; t++, discount *= plan->gamma)
            sum += discount * ((const float *)((const char *)steps[t].row + output->offset))[entry];
        to[entry] = (float)sum;
    }
}

static float discount_after(const struct plan *plan, const struct walk *walk) {
    double discount = 1;
    for (u32 t = walk->begin; t < walk->end; t++) discount *= plan->gamma;
    const struct step *last = (const struct step *)walk->path[plan->stack + walk->end - 1].row;
    return last->terminated ? 0 : (float)discount;
}

#define EACH_WALK(statement)                                                                       \
    for (const struct walk *walk = walks; walk < walks + n; walk++) {                              \
        char *to = batch + walk->position * output.bytes;                                          \
        if (walk->ok) statement;                                                                   \
    }

void copy_windows(const struct plan *plan, const struct output *shared, char *batch, size_t n,
                  const struct walk *walks) {
    const struct output output = *shared; /* a local, so that the stores below cannot alias it */
    const u32 stack = plan->stack;
    if (output.role == FIRST) {
        EACH_WALK(copy_rows(&output, to, &walk->path[stack + walk->begin], 1));
    } else if (output.role == LAST) {
        EACH_WALK(copy_rows(&output, to, &walk->path[stack + walk->end - 1], 1));
    } else if (output.role == RETURN) {
        EACH_WALK(sum_rewards(plan, &output, (float *)to, walk));
    } else if (output.role == DISCOUNT) {
        EACH_WALK(*(float *)to = discount_after(plan, walk));
    } else if (output.role == GAP) {
        EACH_WALK(*(i64 *)to = walk->gap);
    } else if (plan->timeline) {
        EACH_WALK(copy_timeline(plan, &output, to, walk));
    } else if (output.role == BEFORE) {
        EACH_WALK(copy_frames(plan, &output, to, &walk->path[walk->begin]));
    } else {
        EACH_WALK(copy_frames(plan, &output, to, &walk->path[walk->end]));
    }
}

void copy_slots(const struct ring *ring, const struct plan *plan, char **batches, size_t n,
                const u32 *slots) {
    enum { TILE = 8 };
    for (size_t start = 0; start < n; start += TILE) {
        struct visit rows[TILE];
        size_t count = n - start < TILE ? n - start : TILE;
        for (size_t i = 0; i < count; i++) {
            rows[i].row = row_at(ring, slots[start + i]);
            if (start + TILE + i < n) prefetch_row(ring, slots[start + TILE + i]);
        }
        for (size_t i = 0; i < plan->outputs; i++) {
            const struct output output = plan->output[i];
            copy_rows(&output, batches[i] + start * output.bytes, rows, count);
        }
    }
}
