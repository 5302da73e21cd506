/* From walked windows to a batch's arrays. */
#pragma once

#include "read/window.h"

/* Fills one output for the walks that are `ok`. */
void copy_windows(const struct plan *plan, const struct output *output, char *batch, size_t n,
                  const struct walk *walks);

/* Fills every output of a plan that follows no links, from the rows in these slots. */
void copy_slots(const struct ring *ring, const struct plan *plan, char **batches, size_t n,
                const u32 *slots);
