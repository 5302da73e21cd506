/* The gaps of pairs. Each position of a batch gets its gap first, uniformly, and then a step that
 * spans it. A step that lacks a partner at one gap lacks one at all longer gaps. So drawing a gap
 * again, from below one that nothing spans, keeps the gaps uniform over those that are spanned. */
#pragma once

#include "read/group.h"
#include "read/picker.h"

/* For a pair that is read by id, and has no partner at its gap. False if no gap is left. */
bool draw_a_nearer_gap(struct reader *reader, const struct walk *walk);
/* Draws the gaps above `most` again, and sorts the pending positions by their gaps. */
void limit_gaps(struct reader *reader, u32 most);
u32 least_pending_gap(const struct reader *reader); /* once they are sorted; 0 without pairs */
/* What it would cost to list, from the milestones, the rows that span that gap; or SIZE_MAX. */
size_t cost_by_milestones(struct reader *reader);
/* After misses: whether a list would now be cheaper than going on. */
bool gaps_need_a_list(struct reader *reader, const struct picker *picker);
