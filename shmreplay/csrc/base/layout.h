/* Every word that processes share, and who writes it.
 *
 *   0            preamble: magic, layout version, sizes, "ready" (written by _shm/header.py)
 *   CONTROL_AT   struct control
 *   SEATS_AT     struct seat[SEATS]
 *   SEATS_END    the description, as JSON (written by _shm/header.py)
 *   after that   notices, up to the body (written by _shm/notices.py)
 *   body         struct ring_head, dirty bits, tree, leaves, change log, rows
 *                with stored fields: the head of each store, and the budget's pages
 *                for a queue: struct queue_head, entries, and each slot's first id
 *   after it     the pages of the store that grows
 *
 * All zeros is a valid empty body. Moving a word, or changing its meaning, needs a new
 * LAYOUT_VERSION; a new word in unused room does not, if 0 means what files without it meant.
 * Up to version 3, notices have only the padding before the body, a queue no first ids, and the
 * change log only the one entry in the ring's head.
 * Versions 1 and 2 also differ for compressed fields: see _storage/upgrade.py.
 */
#pragma once

#include <assert.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef unsigned u32;
typedef unsigned long long u64;
typedef long long i64;

#define load_relaxed(word) atomic_load_explicit(word, memory_order_relaxed)
#define load_acquire(word) atomic_load_explicit(word, memory_order_acquire)
#define store_relaxed(word, value) atomic_store_explicit(word, value, memory_order_relaxed)
#define store_release(word, value) atomic_store_explicit(word, value, memory_order_release)
#define compare_swap atomic_compare_exchange_strong
/* For a word that only one thread writes at a time: no locked instruction. */
#define count_up(word, amount) store_release(word, load_relaxed(word) + (amount))

/* On x86 every locked instruction is already a full fence, and a second one is costly. */
static inline void fence_after_locked_instruction(void) {
#ifdef __x86_64__
    atomic_signal_fence(memory_order_seq_cst);
#else
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

enum { LAYOUT_VERSION = 4, SEATS = 1024, CONTROL_AT = 128, SEATS_AT = 256 };

/* Bytes of the file that are locked, never read. The kernel drops a lock when its owner dies. */
enum {
    PRESENCE_BYTE = 0, /* shared by everyone attached; exclusive proves that nobody is */
    GUARD_BYTE = 1,    /* exclusive while the name is being removed */
    FIRST_SEAT_BYTE = 2,
    LIMITER_BYTE = FIRST_SEAT_BYTE + SEATS, /* exclusive while the limiter is being set */
    LOG_BYTE,                               /* shared by every handle that records a log */
    UPGRADE_BYTE,                           /* exclusive while its successor is being built */
    SUPERVISED_BYTE,                        /* shared by owners of `Collectors`, until `stop` */
    COLLECTORS_BYTE,                        /* and this one until their workers have all ended */
    INCOMING_BYTE,    /* shared by receivers, while acknowledged rows may be on their way */
    FIRST_ADDER_BYTE, /* and one on for each seat: its handle has added */
};

struct control {
    _Atomic u32 shut_down;  /* set by anyone; cleared by a create that finds it deserted */
    _Atomic u32 seats_used; /* raised by whoever takes a higher seat */
    _Atomic u32 bell;       /* a futex: sleepers set bit 0, wakers add one to clear it */
    _Atomic u32 orphaned; /* a keeper has died: set by its recoverer, cleared by the next keeper */
    _Atomic u64 copy_of;  /* a digest of the file that was loaded; set to 0 by the first change */
    _Atomic u32 refuses_rows; /* it was sized to a dataset: set by `load`, and cleared by `clear` */
    _Atomic i64 imported;     /* rows from files, which no seat counts; changed by loaders */
    alignas(64) _Atomic u64 waited[2]; /* nanoseconds, on each side; raised by waiters */
};

enum side { AS_COLLECTOR, AS_LEARNER };

enum { COPY_OF_AT = CONTROL_AT + offsetof(struct control, copy_of) };

/* Written only by whoever holds the seat's lock: its owner, or the process that recovers it.
 * Counters outlive their owners, and readers sum them over all seats. */
struct seat {
    _Atomic u32 generation; /* raised when an owner has gone and been cleaned up after */
    _Atomic u32 pid;        /* 0 when vacant; for display, never for judging who is alive */
    _Atomic u32 busy;       /* jobs that would need recovery; DEFERRING for each such writer */
    _Atomic u32 held;       /* slots held, or about to be, for views; in a queue, see room.c */
    _Atomic i64 floor;      /* the floor under which `size` was counted */
    _Atomic i64 size;       /* this seat's share of the length; may be negative */
    struct journal {        /* the commit in progress, for recovery to repeat */
        _Atomic u64 slot;   /* slot + 1, or 0 for none */
        _Atomic u64 stamp;
        _Atomic i64 id, size;
    } journal;
    _Atomic u64 added, sampled, updated, stale_updates, recovered;
    _Atomic u32 keeper;  /* its handle came from create, and so decides when the rows may go */
    _Atomic u32 streams; /* not the seat's: raised by anyone whose seed % SEATS is its number */
    _Atomic u32 mends;   /* raised by recovery, to void what its owner had marked in a store */
    _Atomic u32 waited;  /* microseconds, by all its handle's threads; it wraps */
    _Atomic i64
        stored; /* its share of the stores' bytes in use; a death may leave it a little off */
};

/* A writer that defers priorities is a job that lasts, and is in nobody's way if it dies. */
enum { DEFERRING = 1 << 12 };

enum { SEATS_END = SEATS_AT + SEATS * sizeof(struct seat) };

/* A token names one stay on a seat: generation (21 bits), seat + 1 (11), a serial number (31). */
enum { SERIAL_BITS = 31 };
static inline u64 token_of(u32 seat, u32 generation, u32 serial) {
    return (u64)(generation & 0x1fffff) << 42 | (u64)(seat + 1) << 31 | (serial & 0x7fffffff);
}
static inline u32 token_seat(u64 token) { return (u32)(token >> 31 & 0x7ff) - 1; }
static inline bool same_stay(u64 token, u64 other) { return !((token ^ other) >> SERIAL_BITS); }

/* A rate limiter. The samples that are due are added * samples_per_insert - sampled - origin. */
struct shared_limiter {
    _Atomic double samples_per_insert; /* 0 for no limiter */
    _Atomic double tolerance, origin;
    _Atomic i64 min_size;
};

/* Sums over the episodes that a writer's step or reset has ended; raised by that writer. */
struct ended {
    _Atomic u64 begun, episodes; /* raised before the others, and after them */
    _Atomic u64 steps;
    _Atomic u64 returns, fractions; /* signed: whole parts, and the rest times FRACTIONS */
    _Atomic u64 beyond_range;       /* returns that are NaN, or not below LARGEST_RETURN */
};
#define FRACTIONS 0x1p32
#define LARGEST_RETURN 0x1p44

struct ring_head {
    alignas(128) _Atomic i64 cursor; /* the next id; raised by writers */
    alignas(64) struct ended ended;
    alignas(128) _Atomic i64 floor; /* ids below are absent; negative while a clear settles */
    _Atomic i64 clears;             /* raised by clear, to tell one request from another */
    _Atomic u32 top_priority;       /* the largest leaf value; written by samplers and clear */
    _Atomic u32 largest_batch;      /* raised by samplers, for the rate limiter */
    /* Written by whoever locks LIMITER_BYTE. At version 0 the description's limiter holds. */
    _Atomic u64 limiter_version;
    struct shared_limiter limiters[2]; /* the current one is at version % 2 */
    _Atomic i64 longest_link;          /* the most ids between two linked rows; raised by writers */
    _Atomic i64 looked_at;             /* rows with ids below it come late; raised by selections */
    alignas(128) _Atomic u32 lock;     /* guards the tree: see tree_lock.c */
    _Atomic i64 gaps_end;              /* ids from here on were all used; raised on a skip */
    _Atomic i64 evicted;    /* ids below were looked at for eviction; raised by writers */
    _Atomic i64 crowded;    /* one above the last id evicted for its bytes; raised by writers */
    _Atomic u64 starved_at; /* the rows sampled + 1, when a sampler last found none; stored by it */
    _Atomic u64 evicted_early; /* rows evicted for their bytes; raised by writers */
    _Atomic i64 emptied; /* the slots of ids below have no row, and will get none; as `evicted` */
    _Atomic i64 changes_end;    /* of the change log; raised by whoever has entered something */
    _Atomic i64 changes_wanted; /* nothing need be entered from here on; raised by selections */
    _Atomic u64 only_change;    /* the log, where it has no room of its own */
    _Atomic u64 removals;       /* raised after each */
    _Atomic u64 sweeps;         /* raised by recovery, after it may have changed any slot */
    _Atomic u64 cuts;           /* raised by writers that have closed in mid-episode */
    _Atomic u32 rewards_change; /* set for good before the first update of a reward */
    _Atomic u32 pauses;         /* of updates; raised by readers whose rows keep changing */
    _Atomic u64 sampled_ages;   /* the sum of the sampled rows' distances from the newest id */
};

/* Of an outbox, at the end of its body: see ring/outbox.h. Swapped by whoever sends its rows. */
struct gate {
    _Atomic i64 sent;     /* the rows below are stored at the other end, and may go */
    _Atomic i64 admitted; /* no call begins to add once the cursor is here */
};

/* An entry of the change log is like a queue's, below, with this in place of PUT_BACK. */
#define ONLY_PRIORITY 0x80000000u

/* A stamp: count (48 bits), WAS_COUNTED and REMOVED (1 each), seat (10), COUNTED (1), state (3).
 * The count rises whenever the row's bytes may change, so a reader that sees the same count before
 * and after has read one write. */
enum state { EMPTY, READY, HELD, WRITING, UPDATING };
enum {
    STATE_BITS = 7,
    COUNTED = 8, /* counts in the length and may be drawn: all but the rows that open an episode */
    SEAT_SHIFT = 4,
    REMOVED = 1 << 14,     /* the slot is EMPTY, but keeps its row's id and links */
    WAS_COUNTED = 1 << 15, /* that row was */
    COUNT_SHIFT = 16,
};

static inline enum state state_of(u64 stamp) { return (enum state)(stamp & STATE_BITS); }
static inline u32 seat_of(u64 stamp) { return stamp >> SEAT_SHIFT & (SEATS - 1); }
static inline bool is_readable(u64 stamp) { return state_of(stamp) - (u32)READY <= HELD - READY; }
static inline bool is_taken(u64 stamp) { return state_of(stamp) >= HELD; }
static inline bool is_unclaimed(u64 stamp) { return (stamp & (STATE_BITS | REMOVED)) < HELD; }
static inline bool has_head(u64 stamp) {
    return state_of(stamp) == EMPTY ? stamp & REMOVED : state_of(stamp) != WRITING;
}
static inline bool same_count(u64 stamp, u64 other) { return !((stamp ^ other) >> COUNT_SHIFT); }
static inline u64 raised(u64 stamp) { return stamp + (1 << COUNT_SHIFT); }
static inline u64 restamp(u64 stamp, enum state state, u32 seat) {
    return (stamp & ~(u64)(0xffff ^ COUNTED)) | (u64)seat << SEAT_SHIFT | state;
}

/* The start of every slot. Its fields follow; only the seat in a taken stamp writes any of it. */
struct row {
    _Atomic u64 stamp;
    _Atomic i64 id; /* the previous row's until the commit */
};

/* The start of a slot in a ring of episodes. */
struct step {
    struct row row;
    _Atomic i64 previous; /* id of the same writer's row before, or -1 */
    _Atomic i64 next;     /* ~id while open; then swapped, once, for an id and/or LINK_CUT */
    u64 writer;           /* a token */
    u32 index;            /* of the step in its episode */
    float reward;
    uint8_t terminated, truncated;
};

#define LINK_CUT ((i64)1 << 62) /* the episode goes no further than this row */
/* A link that tells the row's writer that its episode was removed: see ring/remove.h. Swapped from
 * an open link by the remover, and for LINK_CUT by that writer. */
static inline i64 notice_for(i64 id) { return id | LINK_CUT; }
enum { STEP_BYTES = offsetof(struct step, truncated) + 1 };

/* A leaf: lap + 1 (32 bits; the whole leaf is 0 for no row), GIVEN (1), mass (a float32 without
 * its sign). Its low half, the value, orders as an integer: given priorities first, then by mass.
 * Stored by the slot's writer; swapped by updates, clear and recovery. */
#define GIVEN 0x80000000u /* the priority was passed in rather than defaulted */
enum { FAN_OUT = 16 };

/* Where a value lies in a store: see store/store.h. Written like the rest of its row. */
struct reference {
    u64 first : 63; /* its first extent's offset in the store; 0 for an empty value */
    u64 lz4 : 1;    /* the extents hold an LZ4 block, and not the value itself */
    u32 length;     /* of the value */
    u32 version;    /* the stamp's count when it was written */
};

struct store_head {
    alignas(128) _Atomic u64 pages;  /* of one that grows; raised once they are allocated */
    _Atomic u32 audits;              /* raised by recovery: each page is due for one more */
    alignas(128) _Atomic u64 full[]; /* hints; bit i stands for page i, and every so many on */
};

/* The start of each page. Its extents follow, end to end. */
struct page {
    _Atomic u64 lock;   /* 0, or a seat's mark. Its holder writes the next two, and takes extents */
    _Atomic u32 at;     /* how far the search for free extents has come */
    _Atomic u32 audits; /* the head's, when it was last audited */
    _Atomic u32 freed;  /* bytes, since that search began; raised by whoever frees */
    u32 unused[3];
};

struct extent {
    _Atomic u64 owner; /* 0, a seat's mark, or a row's; swapped by the owner, or by an audit */
    _Atomic u64 shape; /* its value's next extent / 16 (40 bits); its bytes, these too (24) */
};

/* Marks: a seat's is 1 (1 bit), its number (31) and its `mends` (32). A row's is 0 (1), its slot
 * plus one (31), and its reference's version (32). */
#define BY_A_SEAT ((u64)1 << 63)
static inline u64 mark_of_row(u64 slot, u32 version) { return (slot + 1) << 32 | version; }

/* A queue delivers its rows by id, and any slot may hold any id: see queue/order.h. */
struct queue_head {
    alignas(128) _Atomic u64 first; /* ids below have been delivered; swapped by consumers */
    _Atomic u64 dropped;            /* of those, for being below a minimum; raised by consumers */
    alignas(128) _Atomic u64 end;   /* a hint: ids below have entries; stored by producers */
    _Atomic u64 next_slot;          /* a hint: where to look for room; swapped by producers */
    _Atomic u64 short_at, stuck_at; /* stored by producers: see queue_make_do */
    _Atomic i64 turn_until;         /* swapped by producers: see queue/turn.h */
    _Atomic u64 turn_bytes;         /* stored by the one that has the turn */
    _Atomic u64 turn_suspended_at;  /* `first`, plus one; stored by consumers */
};

/* An entry: its id's lap among the entries, plus one (32 bits), PUT_BACK (1), and its row's slot
 * (31). Swapped, from the lap before, by whoever has the slot. A row that has been put back is
 * delivered under its first id, which the same seat has stored before. */
#define PUT_BACK 0x80000000u
static inline u64 entry_of(u64 lap, u64 slot) { return (lap + 1) << 32 | slot; }

static_assert(sizeof(struct queue_head) == 256, "the queue's head has changed");
static_assert(sizeof(struct reference) == 16 && sizeof(struct page) == 32, "a store has changed");
static_assert(sizeof(void *) == 8 && ATOMIC_LLONG_LOCK_FREE == 2, "needs 64-bit atomics");
static_assert(CONTROL_AT + sizeof(struct control) <= SEATS_AT, "control overlaps the seats");
static_assert(sizeof(struct seat) == 128, "a seat has its cache lines to itself");
static_assert(sizeof(struct ring_head) == 384, "the ring's head has changed");
static_assert(sizeof(struct row) == 16 && STEP_BYTES == 50, "a row's head has changed");
