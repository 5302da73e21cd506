/* From walked windows to a batch's arrays. */
#pragma once

#include "read/unpack.h"

/* Fills one output for the walks that are `ok`, and fails those whose stored values have gone. */
void copy_windows(const struct plan *plan, const struct output *output, char *batch, size_t n,
                  struct walk *walks, struct unpacker *unpacker);

/* Fills every output of a plan that follows no links, from the rows in these slots. */
void copy_slots(const struct ring *ring, const struct plan *plan, char **batches, size_t n,
                const u32 *slots, struct unpacker *unpacker);
