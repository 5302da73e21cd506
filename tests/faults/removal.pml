/* Removing an episode that is still being written, with death at any step.
 *
 * Row 0 is stored, and its writer goes on to add the others. A remover takes the rows out from the
 * oldest on; after a death it is recovered, and the call is repeated. The writer's death is final.
 * Other writers may reuse a removed row's slot once the remover has left it for good. Memory is
 * taken to be sequentially consistent. Each -D option below removes a safeguard, and must make an
 * assertion fail.
 */
#define ROWS 4
#define DEATHS 2

mtype = { NOTHING, READY, CLAIMED, REMOVED, REUSED, OPEN, LINKED, NOTICE, CUT };
mtype state[ROWS] = NOTHING, next[ROWS] = OPEN;
byte deaths, done;
bool is_removed, writer_is_gone;

#define SWAP(word, from, to, swapped) if :: word == from -> word = to; swapped = true :: else -> swapped = false fi
#define STEP(action) if :: atomic { action } :: atomic { deaths < DEATHS -> deaths++; goto dead } fi

proctype writer() {
    byte row = 1; bool dropping, swapped, committing, linked;
    do
    :: row < ROWS ->
        STEP(SWAP(next[row - 1], NOTICE, CUT, swapped); dropping = dropping || swapped);
        STEP(state[row] = (dropping -> REMOVED : READY); committing = true);
        STEP(SWAP(next[row - 1], OPEN, LINKED, linked); committing = false);
#ifndef NO_SECOND_LOOK
        if
        :: !linked && next[row - 1] == NOTICE ->
            STEP(SWAP(state[row], READY, REMOVED, swapped); dropping = true);
            STEP(SWAP(next[row - 1], NOTICE, CUT, swapped))
        :: else
        fi;
#endif
        row++
    :: else -> goto gone
    od;
dead: /* and recovered */
    atomic { if :: committing -> SWAP(next[row - 1], OPEN, LINKED, swapped) :: else fi };
#ifndef NO_RECOVERY_OF_THE_STEP
    atomic { if :: state[row] == READY && next[row - 1] == NOTICE -> state[row] = REMOVED :: else fi };
#endif
gone:
    atomic { writer_is_gone = true; done++ }
}

proctype remover() {
    byte row; bool swapped, claimed;
again:
    row = 0;
    do
    :: STEP(SWAP(state[row], READY, CLAIMED, claimed));
#ifdef NO_NOTICE_ON_A_REPEAT
       STEP(if :: claimed -> SWAP(next[row], OPEN, NOTICE, swapped) :: else fi);
#else
       STEP(SWAP(next[row], OPEN, NOTICE, swapped));
#endif
       /* A reader that found this row whole would take the notice for its episode's end. */
       assert(state[row] != READY);
       STEP(if :: claimed -> state[row] = REMOVED; claimed = false :: else fi);
       if :: next[row] == LINKED -> row++ :: else -> break fi
    od;
    atomic { is_removed = true; done++; goto finished };
dead:
    atomic { if :: claimed -> state[row] = REMOVED :: else fi; goto again };
finished:
    skip
}

proctype others() {
    byte row;
    is_removed;
    do
    :: select(row : 0 .. ROWS - 1);
       atomic {
           if
#ifdef REUSE_UNDER_A_NOTICE
           :: state[row] == REMOVED && next[row] != OPEN -> state[row] = REUSED; next[row] = CUT
#else
           :: state[row] == REMOVED && next[row] != OPEN && (next[row] != NOTICE || writer_is_gone) ->
              state[row] = REUSED; next[row] = CUT
#endif
           :: else
           fi
       }
    :: break
    od
}

init {
    byte row;
    state[0] = READY;
    atomic { run writer(); run remover(); run others() };
    done == 2;
    for (row : 0 .. ROWS - 1) { assert(state[row] != READY) }
}
