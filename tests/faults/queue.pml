/* Append, take, view and recover, on a queue of two slots and two entries, with death at any step.
 *
 * Two producers write three rows between them. One consumer copies rows, and another reserves one,
 * to view it or to put it back. A fifth process recovers the dead. Any may die, twice in all, or stand still for as long as the others
 * run. No step waits, so nobody can be held up; a process that finds no room or no row gives up.
 * Memory is taken to be sequentially consistent. Each -D option below removes a safeguard, and must
 * make an assertion fail.
 */
#define SLOTS 2
#define SEATS 4 /* the producers', the taker's, the viewer's */
#define DEATHS 2

mtype = { EMPTY, READY, HELD, WRITING };
typedef Row { mtype state = EMPTY; byte seat, count, id, a, b };
typedef Entry { byte laps, slot };
Row row[SLOTS];
Entry entry[SLOTS];
bool locked[SEATS] = true, dirty[SEATS] = true;
byte first, deaths, ended;
/* For the assertions, by a row's value: 1 and 2 are one producer's, and 3 is the other's. */
bool acknowledged[4], excused[4], put_back;
byte delivered[4];

#define STEP(action) if :: atomic { action } :: atomic { deaths < DEATHS -> deaths++; goto dead } fi
#define ENTERED(i) (entry[(i) % SLOTS].laps == (i) / SLOTS + 1)
#define IN_ORDER(s) (row[s].id >= first && ENTERED(row[s].id) && entry[row[s].id % SLOTS].slot == s)

proctype producer(byte me; byte value; byte last) {
    byte s, count, id; bool mine;
    do
    :: value <= last ->
        STEP(if :: s = 0 :: s = 1 fi; count = row[s].count;
             mine = row[s].state == EMPTY || (row[s].state == READY && row[s].id < first));
        STEP(mine = mine && row[s].count == count && (row[s].state == EMPTY || row[s].state == READY);
             if :: mine -> row[s].state = WRITING; row[s].seat = me; row[s].count++ :: else fi;
             count = 0);
        if :: !mine -> break :: else fi;
        STEP(row[s].a = value);
        STEP(row[s].b = value; id = first);
        do
        :: STEP(mine = entry[id % SLOTS].laps == id / SLOTS;
#ifndef LATE_ID
                if :: mine -> row[s].id = id :: else fi
#endif
           );
           STEP(mine = mine && entry[id % SLOTS].laps == id / SLOTS;
                if
                :: mine -> assert(id < first + SLOTS); /* no entry is overwritten before its delivery */
                           entry[id % SLOTS].laps++; entry[id % SLOTS].slot = s
                :: else -> id++
                fi);
           if :: mine -> break :: else fi
        od;
        STEP(row[s].id = id; row[s].state = READY; acknowledged[value] = true; value++; id = 0; s = 0)
    :: else -> break
    od;
    dirty[me] = false;
dead: atomic { locked[me] = false; ended++; s = 0; count = 0; id = 0; mine = false; value = 0 }
}

proctype taker(byte me) {
    byte id, s, a, b, rounds; bool found, later;
    do
    :: rounds < 2 ->
        STEP(id = first; rounds++);
        STEP(found = ENTERED(id); s = entry[id % SLOTS].slot);
        if :: !found -> break :: else fi;
        STEP(a = row[s].a);
        STEP(b = row[s].b);
        STEP(found = first == id;
             if :: found -> first++ :: else fi;
#ifdef UNCHECKED_REMOVAL
             found = true;
#endif
             if
             :: found -> assert(a == b && a && (put_back || !(later && a == 1))); /* whole, and in order */
                         later = later || a == 2; delivered[a]++
             :: else
             fi;
             a = 0; b = 0; s = 0; id = 0)
    :: else -> break
    od;
dead: atomic { dirty[me] = false; locked[me] = false; ended++; id = 0; s = 0; a = 0; b = 0; rounds = 0; found = false; later = false }
}

proctype viewer(byte me) {
    byte id, s, value; bool held;
    STEP(id = first);
    STEP(held = ENTERED(id); s = entry[id % SLOTS].slot);
#ifndef HOLD_AFTER_REMOVAL
    STEP(held = held && row[s].state == READY; if :: held -> row[s].state = HELD; row[s].seat = me :: else fi);
#endif
    STEP(if :: held && first == id -> first++; value = row[s].a; excused[value] = true :: else fi);
#ifdef HOLD_AFTER_REMOVAL
    STEP(held = held && row[s].state == READY; if :: held -> row[s].state = HELD; row[s].seat = me :: else fi);
#endif
    if
    :: skip
    :: value && held -> /* the slot becomes a producer's, and the row is appended again */
#ifdef PUT_BACK_WHILE_HELD
       STEP(id = first);
#else
       STEP(row[s].state = WRITING; id = first);
#endif
       do
       :: STEP(held = entry[id % SLOTS].laps == id / SLOTS; if :: held -> row[s].id = id :: else fi);
          STEP(held = held && entry[id % SLOTS].laps == id / SLOTS;
               if
               :: held -> assert(id < first + SLOTS);
                          entry[id % SLOTS].laps++; entry[id % SLOTS].slot = s;
                          excused[value] = false; put_back = true; value = 0
               :: else -> id++
               fi);
          if :: held -> break :: else fi
       od
    fi;
    STEP(if
         :: value && held -> assert(row[s].a == value && row[s].b == value); /* it stands still */
                     delivered[value]++; excused[value] = false
         :: else
         fi);
    STEP(if :: held -> row[s].state = READY :: else fi; dirty[me] = false);
dead: atomic { locked[me] = false; ended++; id = 0; s = 0; value = 0; held = false }
}

proctype recoverer() {
    byte n, s, waiting; bool whole;
    do
    :: atomic {
           if
           :: dirty[0] && !locked[0] -> n = 0
           :: dirty[1] && !locked[1] -> n = 1
           :: dirty[3] && !locked[3] -> n = 3
           fi;
           locked[n] = true
       };
       for (s : 0 .. SLOTS - 1) {
           if
           :: (row[s].state == HELD || row[s].state == WRITING) && row[s].seat == n ->
#ifdef NO_LOOKUP
              STEP(whole = row[s].state == HELD);
#else
              STEP(whole = row[s].state == HELD || IN_ORDER(s));
#endif
              STEP(row[s].state = (whole -> READY : EMPTY); whole = false)
           :: else
           fi
       }
       STEP(dirty[n] = false);
dead:  atomic { locked[n] = false; n = 0; s = 0; whole = false } /* or its successor starts over */
    :: atomic {
           ended == SEATS && !dirty[0] && !dirty[1] && !dirty[3];
           for (s : 0 .. SLOTS - 1) {
               assert(row[s].state == EMPTY || row[s].state == READY); /* capacity comes back */
               waiting = waiting + (row[s].state == READY && row[s].id >= first)
           }
           do /* what is left is delivered */
           :: ENTERED(first) -> s = entry[first % SLOTS].slot;
                                assert(row[s].state == READY && row[s].id == first && row[s].a == row[s].b);
                                delivered[row[s].a]++; first++; waiting--
           :: else -> break
           od;
           assert(!waiting);
           for (n : 1 .. 3) { /* each once, but for what a killed consumer had */
               assert(delivered[n] <= 1 && (!acknowledged[n] || delivered[n] || excused[n]))
           }
           break
       }
    od
}

init { atomic { run producer(0, 1, 2); run producer(1, 3, 3); run taker(2); run viewer(3); run recoverer() } }
