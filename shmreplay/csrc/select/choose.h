/* Drawing members: a group, each as likely as the next, and then one of its members by mass. */
#pragma once

#include "base/set.h"
#include "select/members.h"

struct choice {
    i64 id;
    u32 slot, group, place;
    u32 mark; /* left for the caller */
    float mass, probability;
    double correction; /* its group's mean mass over its own */
};

/* Returns how many of n it found, which is less only if no others are left. It passes over the ids
 * to `avoid`, to which it adds those that it finds if they must be `distinct`. Probabilities are as
 * if it avoided none. The caller then checks `is_short_of_memory`. */
size_t choose_members(struct members *members, int window, struct set *avoid, bool distinct,
                      u64 *random, size_t n, struct choice *choices);
/* Importance weights, whose largest is 1. */
void weigh_corrections(size_t n, const double *corrections, double beta, float *weights);
