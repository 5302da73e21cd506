#include "read/notes.h"

void notes_free(struct notes *notes) {
    if (notes->episodes) episodes_free(notes->episodes);
    catalogue_free(&notes->catalogue);
    shortlist_free(&notes->shortlist);
    free(notes);
}
