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

static void copy_timeline(const struct plan *plan, const struct output *output, char *to,
                          const struct walk *walk) {
    size_t length = plan->burn_in + plan->steps, bytes = output->bytes / length;
    memset(to, 0, walk->begin * bytes);
    memset(to + walk->end * bytes, 0, (length - walk->end) * bytes);
    to += walk->begin * bytes;
    for (u32 t = walk->begin; t < walk->end; t++) {
        const struct visit *visit = &walk->path[plan->stack + t];
        const struct step *step = (const struct step *)visit->row;
        switch (output->role) {
        case BEFORE: to = copy_rows(output, to, &walk->path[t], plan->stack); break;
        case AFTER: to = copy_rows(output, to, &walk->path[t + 1], plan->stack); break;
        case MASK: *to++ = 1; break;
        case TRUNCATED:
            *to++ = step->truncated || (t + 1 == walk->end && walk->ended && !step->terminated);
            break;
        default: to = copy_rows(output, to, visit, 1);
        }
    }
}

static float n_step(const struct plan *plan, enum role role, const struct walk *walk) {
    const struct visit *steps = walk->path + plan->stack;
    double sum = 0, discount = 1;
    for (u32 t = walk->begin; t < walk->end; t++, discount *= plan->gamma)
        sum += discount * ((const struct step *)steps[t].row)->reward;
    if (role == RETURN) return (float)sum;
    return ((const struct step *)steps[walk->end - 1].row)->terminated ? 0 : (float)discount;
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
    } else if (output.role == RETURN || output.role == DISCOUNT) {
        EACH_WALK(*(float *)to = n_step(plan, output.role, walk));
    } else if (plan->timeline) {
        EACH_WALK(copy_timeline(plan, &output, to, walk));
    } else if (output.role == BEFORE) {
        EACH_WALK(copy_rows(&output, to, &walk->path[walk->begin], stack));
    } else {
        EACH_WALK(copy_rows(&output, to, &walk->path[walk->end], stack));
    }
}
