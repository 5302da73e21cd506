#include "store/store.h"

#include <string.h>

#include "base/faults.h"
#include "base/linux.h"

enum {
    HEAD = sizeof(struct extent),
    LEAST_PIECE = 64,        /* a value is not split to use a smaller hole */
    MOST_SPARED = 256 << 20, /* of the address space, after a region has been mapped */
    WORTH_A_READ = 8 << 10,  /* from a disk, so many bytes are asked for together */
    WORTH_A_SEARCH = 16,     /* a page is searched again once this part of it has been freed */
};

/* Pages */

static u64 region_start(u32 region) {
    return region ? (u64)1 << (FIRST_REGION_BITS - 1 + region) : 0;
}
static u64 region_bytes(u32 region) { return region_start(region ? region : 1); }

static u32 full_bits_for(u64 pages) {
    return pages < FULL_BITS ? (u32)(pages / 1024 + 1) * 1024 : FULL_BITS;
}

size_t store_head_bytes(u64 pages) { return sizeof(struct store_head) + full_bits_for(pages) / 8; }

void store_use_pages(struct store *store, char *start, u64 size) {
    for (u32 region = 0; region < REGIONS; region++) store->regions[region] = (uintptr_t)start;
    store->size = size;
    store->full_bits = full_bits_for(size / store->page_bytes);
}

static bool map_region(struct store *store, u32 region, bool sparing) {
    uintptr_t none = 0;
    u64 start = region_start(region), bytes = region_bytes(region);
    if (sparing && !has_address_space(bytes + (bytes < MOST_SPARED ? bytes : MOST_SPARED)))
        return false;
    char *base = memory_map(store->seats->probe_fd, store->file_at + start, bytes);
    if (base && store->is_on_disk) memory_expect_random(base, bytes);
    if (base && !compare_swap(&store->regions[region], &none, (uintptr_t)base - start))
        memory_unmap(base, bytes); /* another thread was quicker */
    return base;
}

/* A region reaches beyond the file's end, which is harmless while nothing there is touched. */
u64 store_map(struct store *store, u64 size, bool sparing) {
    u32 region = 0;
    while (region < REGIONS && region_start(region) < size &&
           (load_relaxed(&store->regions[region]) || map_region(store, region, sparing)))
        region++;
    if (region_start(region) < size) return region_start(region);
    store_relaxed(&store->next_mapping, 0);
    return size;
}

u64 store_size(struct store *store) {
    u64 known = load_acquire(&store->size);
    u64 pages = store->file_at ? load_acquire(&store->head->pages) : 0;
    if (pages <= known / LARGEST_PAGE || clock_now() < load_relaxed(&store->next_mapping))
        return known;
    u64 size = pages * LARGEST_PAGE;
    bool is_cut_short = pages > region_start(REGIONS) / LARGEST_PAGE ||
                        (i64)(store->file_at + size) > file_size(store->seats->probe_fd);
    store_relaxed(&store->is_cut_short, is_cut_short);
    if (is_cut_short) return known;
    u64 mapped = store_map(store, size, true);
    if (mapped < size) store_relaxed(&store->next_mapping, clock_now() + 1000 * MILLISECOND);
    while (known < mapped && !compare_swap(&store->size, &known, mapped)) {}
    return load_acquire(&store->size);
}

void store_close(struct store *store) {
    for (u32 region = 0; store->file_at && region < REGIONS; region++) {
        uintptr_t address = atomic_exchange(&store->regions[region], 0);
        if (address) memory_unmap((char *)(address + region_start(region)), region_bytes(region));
    }
    store->size = store->file_at = 0;
}

static void forget_full(struct store *store) {
    for (u32 word = 0; word < store->full_bits / 64; word++)
        atomic_store(&store->head->full[word], 0);
}

static struct page *page_at(struct store *store, u64 number) {
    return (struct page *)store_at(store, number * store->page_bytes);
}

static bool is_due_for_audit(const struct store *store, const struct page *page) {
    return load_acquire(&page->audits) != atomic_load(&store->head->audits);
}

/* A new search resets `at` first, and its reason second. So this looks at `at` last. */
static bool may_have_room(const struct store *store, const struct page *page) {
    return is_due_for_audit(store, page) ||
           atomic_load(&page->freed) >= store->page_bytes / WORTH_A_SEARCH ||
           atomic_load(&page->at) < store->page_bytes;
}

static bool is_marked_full(const struct store *store, u64 number) {
    u64 bit = number % store->full_bits;
    return atomic_load(&store->head->full[bit / 64]) >> bit % 64 & 1;
}

static void unmark_full(const struct store *store, u64 number) {
    u64 bit = number % store->full_bits;
    if (is_marked_full(store, number))
        atomic_fetch_and(&store->head->full[bit / 64], ~((u64)1 << bit % 64));
}

/* Zeros are valid pages. Rivals that grow at once allocate the same bytes, which is harmless.
 * In a large store the new pages share their bits with old ones, which may be marked full. */
void store_grow(struct store *store, u64 size) {
    u64 pages = size / LARGEST_PAGE, seen = atomic_load(&store->head->pages);
    FAULT("store: pages allocated");
    while (seen < pages && !compare_swap(&store->head->pages, &seen, pages)) {}
    FAULT("store: grown");
    for (u64 number = seen; number < pages; number++) unmark_full(store, number);
}

/* Extents */

static u32 bytes_in(u64 shape) { return shape & 0xffffff; }
static u64 next_after(u64 shape) { return (shape >> 24) * HEAD; }
static u32 padded(u64 bytes) { return (u32)(bytes + HEAD - 1) / HEAD * HEAD; }
static struct extent *extent_in(struct page *page, u32 at) {
    return (struct extent *)((char *)page + at);
}

/* Zeros span the rest of their page, and so does damage. */
static u32 span_at(const struct store *store, struct page *page, u32 at) {
    u32 span = padded(bytes_in(load_relaxed(&extent_in(page, at)->shape)));
    return span && span <= store->page_bytes - at ? span : store->page_bytes - at;
}

static bool may_start_at(const struct store *store, u64 at) {
    return at % HEAD == 0 && (at & (store->page_bytes - 1)) >= sizeof(struct page);
}

static bool fits_its_page(const struct store *store, u64 at, u64 shape) {
    return bytes_in(shape) > HEAD &&
           bytes_in(shape) <= store->page_bytes - (at & (store->page_bytes - 1));
}

/* NULL unless a whole extent with some of a value lies there. Its shape is read only here. */
static struct extent *extent_at(struct store *store, u64 at, u64 *shape) {
    struct extent *extent = may_start_at(store, at) ? (struct extent *)store_at(store, at) : NULL;
    return extent && fits_its_page(store, at, *shape = load_relaxed(&extent->shape)) ? extent
                                                                                     : NULL;
}

/* For readers. An extent that this process could not map is read from the file. */
struct sighting {
    u64 owner, shape;
    const char *bytes; /* or NULL, if they are not mapped */
};

static inline bool look_at(struct store *store, u64 at, struct sighting *seen) {
    const struct extent *extent = extent_at(store, at, &seen->shape);
    seen->bytes = extent ? (const char *)(extent + 1) : NULL;
    if (extent) return seen->owner = load_relaxed(&extent->owner), true;
    return store->file_at && may_start_at(store, at) && at < store_whole_size(store) &&
           file_read(store->seats->probe_fd, store->file_at + at, seen, HEAD) &&
           fits_its_page(store, at, seen->shape);
}

static bool is_void(const struct store *store, u64 mark) {
    u32 number = (u32)(mark >> 32) & ~(u32)(BY_A_SEAT >> 32);
    if (mark & BY_A_SEAT)
        return number >= SEATS || load_acquire(&store->seats->all[number].mends) != (u32)mark;
    if (number - 1 >= store->rows.capacity) return true;
    const struct reference *references =
        (const struct reference *)(store->rows.first + (number - 1) * store->rows.stride);
    for (u64 field = 0; field < store->rows.fields; field++)
        if (__atomic_load_n(&references[field].version, __ATOMIC_ACQUIRE) == (u32)mark)
            return false;
    return true;
}

/* The swap fails if the mark's owner has passed the extent on since we read it. */
static void audit(struct store *store, struct page *page) {
    u32 audits = atomic_load(&store->head->audits);
    for (u32 at = sizeof *page, span; at < store->page_bytes; at += span) {
        span = span_at(store, page, at);
        u64 mark = load_acquire(&extent_in(page, at)->owner);
        if (!mark || !is_void(store, mark)) continue;
        FAULT("store: unowned extent found");
        if (compare_swap(&extent_in(page, at)->owner, &mark, 0))
            atomic_fetch_sub(&store->seats->mine->stored, span);
    }
    store_relaxed(&page->at, 0);
    FAULT("store: audited");
    store_release(&page->audits, audits);
}

/* A lock whose mark is void has lost its holder. */
static bool lock_page(struct store *store, struct page *page) {
    u64 holder = load_acquire(&page->lock);
    if (holder && holder & BY_A_SEAT && !is_void(store, holder)) return false;
    if (!compare_swap(&page->lock, &holder, mark_of_seat(store->seats))) return false;
    FAULT("store: page locked");
    if (is_due_for_audit(store, page)) audit(store, page);
    return true;
}

/* Joins the free extents from `at` on, until they have so many bytes. Returns their span. */
static u32 join_free(struct store *store, struct page *page, u32 at, size_t wanted) {
    u32 span = span_at(store, page, at);
    while (span < wanted && at + span < store->page_bytes &&
           !load_acquire(&extent_in(page, at + span)->owner))
        span += span_at(store, page, at + span);
    /* A late reader of the old value that sees what we write here sees its row's new stamp too. */
    atomic_thread_fence(memory_order_release);
    store_relaxed(&extent_in(page, at)->shape, span);
    FAULT("store: joined");
    return span;
}

/* The rest becomes an extent first: it lies within the hole, so it is none until the hole shrinks.
 */
static void take(struct store *store, struct page *page, u32 at, u32 span, u32 bytes) {
    if (padded(bytes) < span) {
        store_relaxed(&extent_in(page, at + padded(bytes))->owner, 0);
        store_relaxed(&extent_in(page, at + padded(bytes))->shape, span - padded(bytes));
    }
    FAULT("store: rest cut off");
    store_release(&extent_in(page, at)->shape, bytes);
    store_release(&extent_in(page, at)->owner, mark_of_seat(store->seats));
    atomic_fetch_add(&store->seats->mine->stored, padded(bytes));
    FAULT("store: extent taken");
}

/* Takes an extent for up to so many bytes of a value, and returns its offset; or 0. */
static u64 take_in_page(struct store *store, u64 number, size_t wanted) {
    struct page *page = page_at(store, number);
    if (!page || !may_have_room(store, page) || !lock_page(store, page)) return 0;
    u32 at = load_relaxed(&page->at) / HEAD * HEAD, found = 0;
    if (at < sizeof *page || (at >= store->page_bytes && may_have_room(store, page))) {
        store_relaxed(&page->at, at = sizeof *page);
        atomic_exchange(&page->freed, 0); /* so that the search finds all that this had counted */
    }
    for (wanted += HEAD; !found && at < store->page_bytes; store_relaxed(&page->at, at)) {
        bool is_free = !load_acquire(&extent_in(page, at)->owner);
        u32 span = is_free ? join_free(store, page, at, wanted) : span_at(store, page, at);
        if (is_free && (span >= wanted || span >= HEAD + LEAST_PIECE)) {
            take(store, page, found = at, span, span < wanted ? span : (u32)wanted);
            span = span_at(store, page, at);
        }
        at += span;
    }
    store_release(&page->lock, 0);
    return found ? number * store->page_bytes + found : 0;
}

/* Marks first and looks again second, as freeing does the reverse, so one sees the other. Dying
 * between the two hides room, which is why recovery forgets every mark. */
static u64 take_under_bit(struct store *store, u64 bit, size_t wanted) {
    for (u64 number = bit, at; page_at(store, number); number += store->full_bits)
        if ((at = take_in_page(store, number, wanted))) return at;
    atomic_fetch_or(&store->head->full[bit / 64], (u64)1 << bit % 64);
    FAULT("store: marked full");
    for (u64 number = bit; page_at(store, number); number += store->full_bits)
        if (may_have_room(store, page_at(store, number))) return unmark_full(store, bit), 0;
    return 0;
}

/* Writers go round the pages as the ring does its slots, so old values mostly leave whole pages. */
static u64 take_anywhere(struct store *store, size_t wanted) {
    u64 last = load_relaxed(&store->page), at = take_in_page(store, last, wanted);
    if (at) return at;
    u64 pages = store_size(store) / store->page_bytes;
    u64 bits = pages < store->full_bits ? pages : store->full_bits;
    for (u64 bit = last % store->full_bits + 1, seen = 0, step; seen < bits; bit += step) {
        if (bit >= bits) bit = 0;
        u64 open = ~atomic_load(&store->head->full[bit / 64]) >> bit % 64;
        if (open & 1 && (at = take_under_bit(store, bit, wanted))) {
            store_relaxed(&store->page, at / store->page_bytes);
            return at;
        }
        step = open >> 1 ? (u64)__builtin_ctzll(open >> 1) + 1 : 64 - bit % 64;
        seen += step < bits - bit ? step : bits - bit;
    }
    return 0;
}

/* Values */

/* Otherwise each 4 KiB would wait for the disk in turn. */
static void expect_use(const struct store *store, const void *start, size_t bytes) {
    if (store->is_on_disk && bytes >= WORTH_A_READ) memory_expect_use(start, bytes);
}

size_t store_append(struct store *store, struct chain_ends *chain, const char *from, size_t bytes) {
    size_t done = 0;
    struct extent *extent;
    for (u64 at, shape; done < bytes && (at = take_anywhere(store, bytes - done)) &&
                        (extent = extent_at(store, at, &shape));) {
        if (chain->last) atomic_fetch_or(&chain->last->shape, at / HEAD << 24);
        else chain->first = at;
        chain->last = extent;
        size_t piece =
            bytes_in(shape) - HEAD < bytes - done ? bytes_in(shape) - HEAD : bytes - done;
        expect_use(store, extent + 1, piece);
        memcpy(extent + 1, from + done, piece);
        done += piece;
        FAULT("store: extent filled");
    }
    return done;
}

static void note_freed(struct store *store, u64 at, u32 span) {
    u64 number = at / store->page_bytes;
    atomic_fetch_sub(&store->seats->mine->stored, span);
    if (atomic_fetch_add(&page_at(store, number)->freed, span) + span >=
        store->page_bytes / WORTH_A_SEARCH)
        unmark_full(store, number);
}

/* Each link is read before its extent is let go. A damaged chain ends where the marks do. */
void store_pass(struct store *store, u64 at, u64 from, u64 to) {
    struct extent *extent;
    for (u64 shape; (extent = extent_at(store, at, &shape)); at = next_after(shape)) {
        if (load_relaxed(&extent->owner) != from) return;
        store_release(&extent->owner, to);
        FAULT("store: extent passed on");
        if (!to) note_freed(store, at, padded(bytes_in(shape)));
    }
    if (at && at >= load_acquire(&store->size) && at < store_whole_size(store))
        store_audit_later(store); /* for someone who can map the rest */
}

i64 store_copy(struct store *store, struct reference reference, char *to, size_t most) {
    size_t done = 0;
    struct sighting seen;
    for (u64 at = reference.first; at; at = next_after(seen.shape)) {
        if (!look_at(store, at, &seen) || (u32)seen.owner != reference.version) return -1;
        size_t piece = bytes_in(seen.shape) - HEAD;
        if (piece > most - done) return -1;
        if (to && seen.bytes) expect_use(store, seen.bytes, piece);
        if (to && seen.bytes) memcpy(to + done, seen.bytes, piece);
        else if (to &&
                 !file_read(store->seats->probe_fd, store->file_at + at + HEAD, to + done, piece))
            return -1;
        done += piece;
    }
    return (i64)done;
}

/* Recovery */

void store_audit_later(struct store *store) {
    atomic_fetch_add(&store->head->audits, 1);
    FAULT("recover: audits due");
    forget_full(store);
}

i64 store_census(struct store *store) {
    i64 bytes = 0;
    struct page *page;
    for (u64 number = 0; (page = page_at(store, number)); number++) {
        if (!lock_page(store, page)) return -1;
        for (u32 at = sizeof *page; at < store->page_bytes; at += span_at(store, page, at))
            if (load_acquire(&extent_in(page, at)->owner))
                bytes += (i64)bytes_in(load_relaxed(&extent_in(page, at)->shape)) - HEAD;
        store_release(&page->lock, 0);
        if (may_have_room(store, page) && is_marked_full(store, number)) return -1;
    }
    return bytes;
}
