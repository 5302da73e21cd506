/* All that the core asks of the kernel. */
#pragma once

#include "base/layout.h"

enum lock_kind { UNLOCKED, SHARED, EXCLUSIVE };

/* Open-file-description locks on one byte. Neither call waits. */
bool byte_lock(int fd, i64 byte, enum lock_kind kind); /* false, with errno, if it was not got */
bool byte_is_locked(int fd, i64 byte);                 /* by any description but this one */

void futex_wait(_Atomic u32 *word, u32 expected, i64 nanoseconds);
void futex_wake_all(_Atomic u32 *word);

#define MILLISECOND 1000000
i64 clock_now(void); /* monotonic nanoseconds */
void clock_sleep(i64 nanoseconds);
void let_others_run(void);
u32 process_id(void);
extern _Thread_local u32 known_thread_id;
u32 ask_thread_id(void);
static inline u32 thread_id(void) { return known_thread_id ? known_thread_id : ask_thread_id(); }
bool thread_is_alive(u32 thread); /* of this process */
u64 memory_bytes(void);           /* the machine's */

int memory_file(const char *label); /* a descriptor; -1, with errno, on failure */
i64 file_size(int fd);
bool file_allocate(int fd, i64 start, i64 bytes); /* false, with errno; it is never emulated */
bool file_read(int fd, u64 start, void *to, size_t bytes);
bool has_address_space(size_t bytes);
char *memory_map(int fd, u64 start, size_t size); /* NULL, with errno, on failure */
void memory_unmap(char *base, size_t size);
void memory_expect_random(char *base, size_t size);     /* no reading ahead in a file */
void memory_expect_use(const char *start, size_t size); /* has a file's pages read together */
void memory_use_huge_pages(char *base, size_t size);    /* where the kernel can */
