/* One lane of a channel, with death at any step.
 *
 * A client makes three calls, over any number of lives, and may give any of them up. Two servers
 * take calls, and may take over each other's at any time, which covers every patience. Anyone may
 * stand still for as long as the others run. An input and an answer have two halves each, and the
 * right answer is the input itself. Memory is taken to be sequentially consistent. Each -D option
 * below removes a safeguard, and must make an assertion fail.
 */
#define CALLS 3
#define DEATHS 2

mtype = { NO_CALL, ASKED, TAKEN, ANSWERED };
mtype phase = NO_CALL;
byte call, desk, deaths;
byte input[2], answers[4]; /* two for each desk */

/* A successor starts with nothing but what is shared. */
#define STEP(action) if :: atomic { action } :: atomic { deaths < DEATHS -> deaths++; goto again } fi
#ifdef ANY_CALL
#define UNANSWERED (phase == TAKEN)
#else
#define UNANSWERED (phase == TAKEN && call == mine)
#endif
#ifdef ONE_DESK
#define AT(d) 0
#else
#define AT(d) (2 * (d))
#endif

active proctype client() {
    byte value, from, got; bool answered;
again:
    do
    :: value < CALLS ->
        value++;
        STEP(answered = phase == ANSWERED);
#ifndef NO_WITHDRAWAL
        STEP(if :: !answered -> phase = NO_CALL :: else fi);
#endif
        STEP(input[0] = value);
        STEP(input[1] = value);
        STEP(call++; phase = ASKED);
        if
        :: skip /* it gives up */
        :: atomic { phase == ANSWERED -> from = desk };
           STEP(got = answers[AT(from)]);
           STEP(assert(got == value && answers[AT(from) + 1] == value))
        fi
    :: else -> break
    od
}

active [2] proctype server() {
    byte me = _pid - 1, mine, seen_desk, a, b; mtype seen; bool ours;
again:
end:
    do
    :: atomic { phase == ASKED || phase == TAKEN -> seen = phase; mine = call; seen_desk = desk };
       STEP(ours = phase == seen && call == mine && desk == seen_desk;
            if :: ours -> phase = TAKEN; desk = me :: else fi);
       if :: !ours -> goto again :: else fi;
       STEP(a = input[0]);
       STEP(b = input[1]);
#ifndef NO_CONFIRMATION
       STEP(ours = UNANSWERED);
       if :: !ours -> goto again :: else fi;
#endif
       assert(a == b);
       STEP(answers[AT(me)] = a);
       STEP(answers[AT(me) + 1] = b);
       STEP(if :: UNANSWERED -> phase = ANSWERED; desk = me :: else fi)
    od
}
