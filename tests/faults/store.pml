/* A store of two extents in one page, under a ring of one slot, with death at any step.
 *
 * Two writers each stage a value, claim the slot, free its old value and adopt the new one. A third
 * only audits. A reader copies the value and validates it by the stamp, and another process recovers
 * the dead. Any but the reader may die, twice in all. Each -D option removes a safeguard, and must
 * make an assertion fail.
 */
#define EXTENTS 2
#define SEATS 2
#define NONE 255
#define DEATHS 2

/* Marks: 0 is free, 1 to 9 a row's version, and from 10 on a seat with its `mends`. */
#define MARK_OF(n) (10 + 10 * (n) + seat[n].mends)
#define IS_VOID(mark) ((mark) >= 10 -> (mark) != MARK_OF((mark) / 10 - 1) : (mark) != row.version)

#define IS_FREE(lock) (lock == 0 || (lock != NONE && IS_VOID(lock)))

mtype = { EMPTY, READY, WRITING };
typedef Row { mtype state = EMPTY; byte seat, count, first = NONE, version, value };
typedef Seat { bool locked = true, busy = true; byte mends };
Row row;
Seat seat[SEATS];
byte owner[EXTENTS], data[EXTENTS];
byte lock, page_audits, audits, deaths, ended;

#define STEP(action) if :: atomic { action } :: atomic { deaths < DEATHS -> deaths++; goto dead } fi

inline audit() {
    STEP(due = audits);
    if
    :: due != page_audits ->
        for (e : 0 .. EXTENTS - 1) {
            STEP(mark = owner[e]);
            STEP(got = mark != 0 && IS_VOID(mark));
#ifdef AUDIT_WITHOUT_SWAP
            STEP(owner[e] = (got -> 0 : owner[e]); mark = 0)
#else
            STEP(owner[e] = (got && owner[e] == mark -> 0 : owner[e]); mark = 0)
#endif
        }
        STEP(page_audits = due)
    :: else
    fi
}

proctype writer(byte me; byte value) {
    byte e, mine, mark, due; bool got;
again:
    STEP(got = IS_FREE(lock); lock = (got -> MARK_OF(me) : lock); mine = NONE);
    if :: got :: else -> goto done /* another page would do */ fi;
    audit();
    STEP(mine = (owner[0] == 0 -> 0 : (owner[1] == 0 -> 1 : NONE)); due = 0; e = 0);
    if :: mine != NONE -> STEP(owner[mine] = MARK_OF(me)) :: else fi;
    STEP(lock = 0);
    if :: mine != NONE :: else -> goto done /* it would grow, or evict */ fi;
    STEP(data[mine] = value);

    STEP(got = row.state != WRITING;
         if :: got -> row.state = WRITING; row.seat = me; row.count++ :: else fi);
    if :: got :: else -> STEP(owner[mine] = 0); goto done fi;
    if
    :: row.first != NONE -> STEP(assert(owner[row.first] == row.version); owner[row.first] = 0)
    :: else
    fi;
#ifdef MARK_BEFORE_REFERENCE
    STEP(owner[mine] = row.count);
    STEP(row.first = mine; row.version = row.count);
#else
    STEP(row.first = mine; row.version = row.count);
    STEP(assert(owner[mine] == MARK_OF(me)); owner[mine] = row.count);
#endif
    STEP(row.value = value; row.state = READY);
done:
    if :: value < 3 -> value = value + 2; goto again :: else fi;
    seat[me].busy = false;
dead: atomic { seat[me].locked = false; ended++; e = 0; mine = 0; mark = 0; due = 0; got = false }
}

/* A third writer, as far as its audit. It has no seat here, so its lock just goes when it does. */
proctype auditor() {
    byte e, mark, due; bool got;
end: atomic { IS_FREE(lock) && page_audits != audits -> lock = NONE };
    audit();
dead: atomic { lock = 0; e = 0; mark = 0; due = 0; got = false }
}

proctype reader() {
    byte count, first, value, copy;
end: atomic { row.state == READY -> count = row.count; first = row.first; value = row.value };
    copy = data[first];
    assert(row.count != count || copy == value) /* whole values */
}

proctype recoverer() {
    byte n, e;
    do
    :: atomic {
           if :: n = 0 :: n = 1 fi;
           if
           :: seat[n].busy && !seat[n].locked -> seat[n].locked = true
           :: else -> n = 0; goto again
           fi
       };
#ifdef AUDIT_TOO_EARLY
       STEP(audits++);
#endif
       if
       :: row.state == WRITING && row.seat == n -> STEP(row.first = NONE; row.version = 0);
                                                   STEP(row.state = EMPTY)
       :: else
       fi;
#ifndef NO_VOIDING
       STEP(seat[n].mends++);
#endif
#ifndef AUDIT_TOO_EARLY
       STEP(audits++);
#endif
       STEP(seat[n].busy = false);
dead:  atomic { seat[n].locked = false; n = 0 }; /* or its successor starts over */
again: skip
    :: atomic {
           ended == SEATS && lock != NONE && !seat[0].busy && !seat[1].busy;
           assert(IS_FREE(lock)); /* the page can be used */
           assert(row.state != READY || /* a stored value keeps its extent */
                  (owner[row.first] == row.version && data[row.first] == row.value));
           for (e : 0 .. EXTENTS - 1) { /* no extent is lost */
               assert(owner[e] == 0 || (row.state == READY && row.first == e) ||
                      (page_audits != audits && IS_VOID(owner[e])))
           }
           break
       }
    od
}

init { atomic { run writer(0, 1); run writer(1, 2); run auditor(); run reader(); run recoverer() } }
