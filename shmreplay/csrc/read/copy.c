/* The rows may change while they are copied; the caller validates after. */
#include "read/copy.h"

enum { MOST_MOVES = 128 };

/* One output's values that are waiting to be copied: together, their size is looked at once. */
struct moves {
    const struct output *output;
    size_t bytes, n; /* of one value, as the output has it */
    struct unpacker *unpacker;
    const char *batch; /* with these, to find the walk that a move belongs to */
    struct walk *walks, *walks_end;
    char *to[MOST_MOVES];
    const char *from[MOST_MOVES];
};

static inline void moves_open(struct moves *moves, const struct output *output,
                              struct unpacker *unpacker) {
    moves->unpacker = unpacker, moves->walks = moves->walks_end = NULL;
    moves->output = output, moves->bytes = output->count * type_size(output->type), moves->n = 0;
}

#define EACH_MOVE(copy)                                                                            \
    for (size_t i = 0; i < n; i++) {                                                               \
        char *to = moves->to[i];                                                                   \
        const char *from = moves->from[i];                                                         \
        copy;                                                                                      \
    }

static void unpack_moves(struct moves *moves, size_t n) {
    enum { AHEAD = 4 };
    for (size_t i = 0, fetched = 0; i < n; i++) {
        while (fetched < n && fetched <= i + AHEAD)
            unpack_soon(moves->unpacker, moves->output->offset,
                        *(const struct reference *)moves->from[fetched++]);
        if (unpack(moves->unpacker, moves->output, moves->from[i], moves->to[i])) continue;
        for (struct walk *walk = moves->walks; walk != moves->walks_end; walk++)
            if (walk->ok &&
                walk->position == (size_t)(moves->to[i] - moves->batch) / moves->output->bytes)
                walk_meets(walk, BUSY);
    }
}

static inline void moves_finish(struct moves *moves) {
    const struct output *output = moves->output;
    size_t n = moves->n, bytes = moves->bytes;
    moves->n = 0;
    if (output->in_store) {
        unpack_moves(moves, n);
    } else if (output->for_later) {
        EACH_MOVE(note_for_later(moves->unpacker->ring, from, to))
    } else if (output->stored != output->type) {
        EACH_MOVE(cast(to, output->type, from, output->stored, output->count))
    } else {
        BY_SIZE(EACH_MOVE, to, from, bytes)
    }
}

static inline char *move_rows(struct moves *moves, char *to, const struct visit *rows, size_t n) {
    size_t offset = moves->output->offset, bytes = moves->bytes, count = moves->n;
    for (size_t i = 0; i < n; i++, to += bytes) {
        if (count == MOST_MOVES) moves->n = count, moves_finish(moves), count = 0;
        moves->to[count] = to;
        moves->from[count++] = (const char *)rows[i].row + offset;
    }
    moves->n = count;
    return to;
}

/* Moves the newest frames of the stack of rows that starts here. */
static inline char *move_frames(const struct plan *plan, struct moves *moves, char *to,
                                const struct visit *stack) {
    u32 frames = moves->output->frames;
    return move_rows(moves, to, stack + plan->stack - frames, frames);
}

static bool is_truncated(const struct plan *plan, const struct walk *walk, u32 t) {
    const struct visit *visit = &walk->path[plan->stack + t];
    const struct step *step = (const struct step *)visit->row;
    bool is_last = t + 1 == walk->end ? walk->ended : !(visit[1].stamp & COUNTED);
    return step->truncated || (is_last && !step->terminated);
}

#define EACH_STEP(statement)                                                                       \
    for (u32 t = walk->begin; t < walk->end; t++) {                                                \
        const struct visit *visit = &walk->path[plan->stack + t];                                  \
        if (!stream || visit->stamp & COUNTED) statement;                                          \
    }

static void copy_with_edges(const struct plan *plan, struct moves *moves, char *to,
                            const struct walk *walk) {
    enum role role = moves->output->role;
    for (u32 at = 0; at < plan->burn_in + plan->steps; at++) {
        u32 t = at < walk->begin ? walk->begin : at < walk->end ? at : walk->end - 1;
        if (role == TRUNCATED) *to++ = is_truncated(plan, walk, t);
        else if (role == EACH) to = move_rows(moves, to, &walk->path[plan->stack + t], 1);
        else to = move_frames(plan, moves, to, &walk->path[t + (role == AFTER)]);
    }
}

static inline void copy_timeline(const struct plan *plan, struct moves *moves, char *to,
                                 const struct walk *walk) {
    const struct output *output = moves->output;
    const bool stream = is_stream(plan);
    size_t length = plan->burn_in + plan->steps, steps = walk->end - walk->begin;
    if (!stream && steps < length) {
        if (plan->repeats_edges && output->role <= TRUNCATED) {
            copy_with_edges(plan, moves, to, walk);
            return;
        }
        size_t bytes = output->bytes / length;
        int padding = output->role == STEP_ID ? -1 : 0;
        memset(to, padding, walk->begin * bytes);
        memset(to + walk->end * bytes, padding, (length - walk->end) * bytes);
        to += walk->begin * bytes;
    }
    const struct visit *first = &walk->path[plan->stack + walk->begin];
    bool is_before = output->role == BEFORE, is_stack = is_before || output->role == AFTER;
    if (!stream && (output->role == EACH || (is_stack && output->frames == 1))) {
        move_rows(moves, to, first - is_before, steps);
        return;
    }
    switch (output->role) {
    case BEFORE: EACH_STEP(to = move_frames(plan, moves, to, &walk->path[t])) break;
    case AFTER: EACH_STEP(to = move_frames(plan, moves, to, &walk->path[t + 1])) break;
    case MASK: EACH_STEP(*to++ = 1) break;
    case TRUNCATED: EACH_STEP(*to++ = is_truncated(plan, walk, t)) break;
    case IS_FIRST: EACH_STEP(*to++ = !((const struct step *)visit->row)->index) break;
    case STEP_ID: EACH_STEP((*(i64 *)to = load_relaxed(&visit->row->id), to += sizeof(i64))) break;
    default: EACH_STEP(to = move_rows(moves, to, visit, 1))
    }
}

/* One observation more than there are steps. The one after an episode's last step is real. */
static void copy_joined(const struct plan *plan, struct moves *moves, char *to,
                        const struct walk *walk) {
    size_t bytes = moves->output->frames * moves->bytes;
    for (u32 at = 0; at <= plan->burn_in + plan->steps; at++, to += bytes) {
        u32 t = at < walk->begin ? walk->begin : at < walk->end ? at : walk->end;
        if (t == at || plan->repeats_edges) move_frames(plan, moves, to, &walk->path[t]);
        else memset(to, 0, bytes);
    }
}

/* Where a transition's steps end. They begin with the drawn one, after the burn-in. */
static inline u32 transition_end(const struct plan *plan, const struct walk *walk) {
    u32 end = plan->burn_in + plan->n_step;
    return walk->end < end ? walk->end : end;
}

/* A next observation may be the one after the episode's last step. */
static void copy_at_offsets(const struct plan *plan, struct moves *moves, char *to,
                            const struct walk *walk) {
    const struct output *output = moves->output;
    bool is_next = output->role == AFTER || output->role == NEXT_MASK;
    i64 from = is_next ? transition_end(plan, walk) : plan->burn_in, last = walk->end - !is_next;
    for (size_t i = 0; i < output->times; i++) {
        i64 at = from + output->offsets[i], t = at < walk->begin ? walk->begin
                                                : at < last      ? at
                                                                 : last;
        if (output->role >= MASK) *to++ = t == at;
        else if (output->role == FIRST) to = move_rows(moves, to, &walk->path[plan->stack + t], 1);
        else to = move_frames(plan, moves, to, &walk->path[t]);
    }
}

static void sum_rewards(const struct plan *plan, const struct output *output, float *to,
                        const struct walk *walk) {
    const struct visit *steps = walk->path + plan->stack;
    u32 end = transition_end(plan, walk);
    for (size_t entry = 0; entry < output->count; entry++) {
        double sum = 0, discount = 1;
        for (u32 t = plan->burn_in; t < end; t++, discount *= plan->gamma)
            sum += discount * ((const float *)((const char *)steps[t].row + output->offset))[entry];
        to[entry] = (float)sum;
    }
}

static float discount_after(const struct plan *plan, const struct walk *walk) {
    double discount = 1;
    u32 end = transition_end(plan, walk);
    for (u32 t = plan->burn_in; t < end; t++) discount *= plan->gamma;
    const struct step *last = (const struct step *)walk->path[plan->stack + end - 1].row;
    return last->terminated ? 0 : (float)discount;
}

/* On a timeline, the first step that is not padding. */
static inline u32 first_step(const struct plan *plan, const struct walk *walk) {
    return plan->timeline ? walk->begin : plan->burn_in;
}

#define EACH_WALK(statement)                                                                       \
    for (const struct walk *walk = walks; walk < walks + n; walk++) {                              \
        char *to = batch + walk->position * output.bytes;                                          \
        if (walk->ok) statement;                                                                   \
    }

void copy_windows(const struct plan *shared_plan, const struct output *shared, char *batch,
                  size_t n, struct walk *walks, struct unpacker *unpacker) {
    /* Locals, so that the stores below cannot alias them. */
    const struct output output = *shared;
    const struct plan own_plan = *shared_plan, *plan = &own_plan;
    const u32 stack = plan->stack;
    struct moves moves;
    moves_open(&moves, &output, unpacker);
    moves.batch = batch, moves.walks = walks, moves.walks_end = walks + n;
    if (output.offsets) {
        EACH_WALK(copy_at_offsets(plan, &moves, to, walk));
    } else if (output.role == FIRST) {
        EACH_WALK(move_rows(&moves, to, &walk->path[stack + first_step(plan, walk)], 1));
    } else if (output.role == LAST) {
        EACH_WALK(move_rows(&moves, to, &walk->path[stack + transition_end(plan, walk) - 1], 1));
    } else if (output.role == RETURN) {
        EACH_WALK(sum_rewards(plan, &output, (float *)to, walk));
    } else if (output.role == DISCOUNT) {
        EACH_WALK(*(float *)to = discount_after(plan, walk));
    } else if (output.role == GAP) {
        EACH_WALK(*(i64 *)to = walk->gap);
    } else if (output.role == JOINED && !output.once) {
        EACH_WALK(copy_joined(plan, &moves, to, walk));
    } else if (plan->timeline && !output.once) {
        EACH_WALK(copy_timeline(plan, &moves, to, walk));
    } else if (output.role == BEFORE || plan->timeline) {
        u32 after = output.role == AFTER;
        EACH_WALK(move_frames(plan, &moves, to, &walk->path[first_step(plan, walk) + after]));
    } else {
        EACH_WALK(move_frames(plan, &moves, to, &walk->path[transition_end(plan, walk)]));
    }
    moves_finish(&moves);
}

void copy_slots(const struct ring *ring, const struct plan *plan, char **batches, size_t n,
                const u32 *slots, struct unpacker *unpacker) {
    enum { TILE = 8 };
    for (size_t start = 0; start < n; start += TILE) {
        struct visit rows[TILE];
        size_t count = n - start < TILE ? n - start : TILE;
        for (size_t i = 0; i < count; i++) {
            rows[i].row = row_at(ring, slots[start + i]);
            if (start + TILE + i < n) prefetch_row(ring, slots[start + TILE + i]);
        }
        for (size_t i = 0; i < plan->outputs; i++) {
            struct moves moves;
            moves_open(&moves, &plan->output[i], unpacker);
            move_rows(&moves, batches[i] + start * plan->output[i].bytes, rows, count);
            moves_finish(&moves);
        }
    }
}
