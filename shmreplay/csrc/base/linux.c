#define _GNU_SOURCE
#include "base/linux.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <linux/memfd.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* Linux 5.14 */
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1; older kernels refuse it, which is harmless */
#endif

enum { HUGE_PAGE = 2 << 20, SECOND = 1000 * MILLISECOND };

bool byte_lock(int fd, i64 byte, enum lock_kind kind) {
    static const short types[] = {[UNLOCKED] = F_UNLCK, [SHARED] = F_RDLCK, [EXCLUSIVE] = F_WRLCK};
    struct flock lock = {.l_type = types[kind], .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    return fcntl(fd, F_OFD_SETLK, &lock) == 0;
}

bool byte_is_locked(int fd, i64 byte) {
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    /* A probe that fails says "locked": taking the living for dead is the one unsafe answer. */
    return fcntl(fd, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

static struct timespec duration(i64 nanoseconds) {
    return (struct timespec){.tv_sec = nanoseconds / SECOND, .tv_nsec = nanoseconds % SECOND};
}

void futex_wait(_Atomic u32 *word, u32 expected, i64 nanoseconds) {
    struct timespec timeout = duration(nanoseconds);
    syscall(SYS_futex, word, FUTEX_WAIT, expected, &timeout, NULL, 0);
}

void futex_wake_all(_Atomic u32 *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

i64 clock_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

void clock_sleep(i64 nanoseconds) {
    struct timespec time = duration(nanoseconds);
    nanosleep(&time, NULL);
}

void let_others_run(void) { sched_yield(); }

u32 process_id(void) { return (u32)getpid(); }

_Thread_local u32 known_thread_id;

static void forget_thread_id(void) { known_thread_id = 0; }
static void forget_at_fork(void) { pthread_atfork(NULL, NULL, forget_thread_id); }

u32 ask_thread_id(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, forget_at_fork);
    return known_thread_id = (u32)syscall(SYS_gettid);
}

bool thread_is_alive(u32 thread) { return thread && !syscall(SYS_tgkill, getpid(), thread, 0); }

u64 memory_bytes(void) { return (u64)sysconf(_SC_PHYS_PAGES) * (u64)sysconf(_SC_PAGESIZE); }

int memory_file(const char *label) { return (int)syscall(SYS_memfd_create, label, MFD_CLOEXEC); }

i64 file_size(int fd) {
    struct stat status;
    return fstat(fd, &status) ? -1 : status.st_size;
}

bool file_allocate(int fd, i64 start, i64 bytes) {
    int status;
    while ((status = fallocate(fd, 0, start, bytes)) && errno == EINTR) {}
    return !status;
}

bool file_read(int fd, u64 start, void *to, size_t bytes) {
    ssize_t got;
    while ((got = pread(fd, to, bytes, (off_t)start)) < 0 && errno == EINTR) {}
    return got == (ssize_t)bytes;
}

bool has_address_space(size_t bytes) {
    char *room = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return room != MAP_FAILED && !munmap(room, bytes);
}

/* Huge pages need an address that is aligned as the file is, so reserve more and trim both ends. */
char *memory_map(int fd, u64 start, size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), whole = (size + page - 1) / page * page;
    char *room = mmap(NULL, whole + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return NULL;
    size_t before = (start - (uintptr_t)room) % HUGE_PAGE;
    int protection = PROT_READ | PROT_WRITE;
    if (mmap(room + before, size, protection, MAP_SHARED | MAP_FIXED, fd, (off_t)start) ==
        MAP_FAILED) {
        int reason = errno;
        munmap(room, whole + HUGE_PAGE);
        errno = reason;
        return NULL;
    }
    if (before) munmap(room, before);
    munmap(room + before + whole, HUGE_PAGE - before);
    return room + before;
}

void memory_unmap(char *base, size_t size) { munmap(base, size); }

void memory_expect_random(char *base, size_t size) { madvise(base, size, MADV_RANDOM); }

void memory_expect_use(const char *start, size_t size) {
    size_t before = (uintptr_t)start % (size_t)sysconf(_SC_PAGESIZE);
    madvise((char *)start - before, before + size, MADV_WILLNEED);
}

/* Collapsing needs one page to be there, and copies those that are: so do it while the rest is a
 * hole. Populating reports a full file system, where touching the page would raise SIGBUS. */
void memory_use_huge_pages(char *base, size_t size) {
    for (size_t at = -(uintptr_t)base % HUGE_PAGE; at + HUGE_PAGE <= size; at += HUGE_PAGE)
        if (madvise(base + at, 1, MADV_POPULATE_WRITE) ||
            madvise(base + at, HUGE_PAGE, MADV_COLLAPSE))
            return;
}
