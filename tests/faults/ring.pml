/* Claim, commit, read, hold and recover, on a ring of two slots, with death at any step.
 *
 * Two writers write three rows between them, so one can be lapped. A learner copies a row or holds
 * it. A fourth process recovers the dead. Any of the four may die, twice in all, and since spin tries
 * every interleaving, any may also stand still for as long as the others run. Memory is taken to be
 * sequentially consistent. Each -D option below removes a safeguard, and must make an assertion fail.
 */
#define SLOTS 2
#define SEATS 3 /* the writers', then the learner's */
#define NONE 255
#define DEATHS 2

mtype = { EMPTY, READY, HELD, WRITING };
typedef Row { mtype state = EMPTY; byte seat, count, id, a, b; bool counted };
typedef Seat { bool locked = true, dirty = true; short size; byte j_slot = NONE, j_id, j_count; short j_size; mtype j_state };
Row row[SLOTS];
Seat seat[SEATS];
byte cursor, deaths, ended;
bool acknowledged[8];

/* Before each step its process may die, which drops the lock on the seat that it has. */
#define STEP(action) if :: atomic { action } :: atomic { deaths < DEATHS -> deaths++; goto dead } fi
#define TAKEN(s) (row[s].state == HELD || row[s].state == WRITING)

#ifdef NEVER_JOURNAL
#define NEEDS_NO_JOURNAL true
#else
#define NEEDS_NO_JOURNAL row[s].counted /* it replaces a row, so the length stays */
#endif

inline apply_journal(n, s) {
    STEP(mine = row[s].state == WRITING && row[s].count == seat[n].j_count);
    if
    :: mine -> STEP(row[s].id = seat[n].j_id);
               STEP(row[s].state = seat[n].j_state; row[s].counted = seat[n].j_state == READY)
    :: else
    fi;
    STEP(seat[n].size = seat[n].j_size; mine = false);
    STEP(seat[n].j_slot = NONE)
}

inline commit(n, s, new_id, new_state) {
    STEP(seat[n].j_id = new_id; seat[n].j_count = row[s].count; seat[n].j_state = new_state;
         seat[n].j_size = seat[n].size + (new_state == READY) - row[s].counted; seat[n].j_slot = s);
    apply_journal(n, s)
}

inline recover(n) {
#ifndef NO_JOURNAL
    s = seat[n].j_slot;
    if :: s != NONE -> apply_journal(n, s) :: else fi;
#endif
    for (s : 0 .. SLOTS - 1) {
        if
        :: row[s].state == HELD && row[s].seat == n -> STEP(row[s].state = READY)
        :: row[s].state == WRITING && row[s].seat == n -> commit(n, s, row[s].id, EMPTY)
        :: else
        fi
    }
    STEP(seat[n].dirty = false)
}

proctype writer(byte me; byte rows) {
    byte id, s, count; mtype state; bool mine;
    do
    :: rows > 0 && cursor < 4 ->
        STEP(id = cursor; cursor++; s = id % SLOTS);
        STEP(state = row[s].state; count = row[s].count);
        STEP(mine = (state == EMPTY || state == READY) && row[s].id <= id);
        STEP(mine = mine && row[s].state == state && row[s].count == count;
             if :: mine -> row[s].state = WRITING; row[s].seat = me; row[s].count++ :: else fi;
             state = EMPTY; count = 0);
        if
        :: mine -> STEP(row[s].a = id);
                   STEP(row[s].b = id);
                   if
                   :: NEEDS_NO_JOURNAL -> STEP(row[s].id = id);
                                          STEP(row[s].state = READY; row[s].counted = true)
                   :: else -> commit(me, s, id, READY)
                   fi;
                   STEP(acknowledged[id] = true; rows--)
        :: else /* busy or lapped: take a later id */
        fi
    :: else -> break
    od;
    seat[me].dirty = false;
dead: atomic { seat[me].locked = false; ended++; id = 0; s = 0; count = 0; mine = false; state = EMPTY; rows = 0 }
}

proctype learner(byte me) {
    byte s, count, id, a, b;
    if :: s = 0 :: s = 1 fi;
    if
    :: atomic { row[s].state == READY || row[s].state == HELD -> count = row[s].count };
       id = row[s].id;
       a = row[s].a;
       b = row[s].b;
#ifdef NO_STAMP_CHECK
       assert(a == id && b == id)
#else
       assert(row[s].count != count || (a == id && b == id)) /* whole rows */
#endif
    :: atomic { row[s].state == READY -> row[s].state = HELD; row[s].seat = me; id = row[s].id };
       STEP(assert(row[s].a == id && row[s].b == id)); /* held rows stand still */
       STEP(row[s].state = READY)
    :: skip
    fi;
    seat[me].dirty = false;
dead: atomic { seat[me].locked = false; ended++; s = 0; count = 0; id = 0; a = 0; b = 0 }
}

proctype recoverer() {
    byte n, s; bool mine;
    do
    :: atomic {
           if :: n = 0 :: n = 1 :: n = 2 fi;
           if
#ifdef RECOVER_THE_LIVING /* as if a timeout meant death */
           :: seat[n].dirty && deaths < DEATHS -> deaths++
#endif
           :: seat[n].dirty && !seat[n].locked -> seat[n].locked = true
           :: else -> n = 0; goto again
           fi
       };
       recover(n);
dead:  atomic { seat[n].locked = false; n = 0; s = 0; mine = false }; /* or its successor starts over */
again: skip
    :: atomic {
           ended == SEATS && !seat[0].dirty && !seat[1].dirty && !seat[2].dirty;
           assert(!TAKEN(0) && !TAKEN(1)); /* capacity comes back */
           assert(seat[0].size + seat[1].size + seat[2].size ==
                  (row[0].state == READY) + (row[1].state == READY)); /* the length is exact */
           for (n : 0 .. 5) { /* nothing acknowledged is lost until the cursor comes round */
               s = n % SLOTS;
               assert(!acknowledged[n] || cursor > n + SLOTS ||
                      (row[s].state == READY && row[s].id == n && row[s].a == n && row[s].b == n))
           }
           break
       }
    od
}

init { atomic { run writer(0, 2); run writer(1, 1); run learner(2); run recoverer() } }
