/* Preloaded into the sweep: makes the nth allocation, use of disk space or new descriptor fail.
 *
 * The core is linked so that its allocations come here as __wrap_malloc and the like, and NumPy's
 * are redirected when the sweep starts. Other code's allocations are left alone. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum kind { NONE, MEMORY, SPACE, DESCRIPTORS };
static const int ERRORS[] = {[MEMORY] = ENOMEM, [SPACE] = ENOSPC, [DESCRIPTORS] = EMFILE};
static _Atomic long countdown, failures;
static enum kind armed;
static bool lasting;
void (*failure_observer)(void *caller); /* or NULL: it is told of each point, and none fails */

/* Returns how many calls have failed since it was last called. */
long failure_arm(enum kind kind, long nth, bool all_later_ones_too) {
    long so_far = failures;
    countdown = nth;
    failures = 0;
    lasting = all_later_ones_too;
    armed = kind;
    return so_far;
}

#define fails(kind) fails_for(kind, __builtin_return_address(0))
static bool fails_for(enum kind kind, void *caller) {
    if (kind != armed) return false;
    if (failure_observer) return failure_observer(caller), false;
    long left = --countdown;
    if (left > 0 || (left < 0 && !lasting)) return false;
    failures++;
    errno = ERRORS[kind];
    return true;
}

#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static void *next;                                                                         \
        (__typeof__(&name))(next ? next : (next = dlsym(RTLD_NEXT, #name)));                       \
    })

/* The core's memory */

void *PyMem_Malloc(size_t bytes) __attribute__((weak));
void *PyMem_Calloc(size_t n, size_t size) __attribute__((weak));
void *__wrap_malloc(size_t bytes) { return fails(MEMORY) ? NULL : malloc(bytes); }
void *__wrap_calloc(size_t n, size_t size) { return fails(MEMORY) ? NULL : calloc(n, size); }
void *__wrap_realloc(void *old, size_t bytes) { return fails(MEMORY) ? NULL : realloc(old, bytes); }
void *__wrap_PyMem_Malloc(size_t bytes) { return fails(MEMORY) ? NULL : PyMem_Malloc(bytes); }
void *__wrap_PyMem_Calloc(size_t n, size_t size) {
    return fails(MEMORY) ? NULL : PyMem_Calloc(n, size);
}
void *__wrap_mmap(void *at, size_t bytes, int protection, int flags, int fd, off_t start) {
    return fails(MEMORY) ? MAP_FAILED : mmap(at, bytes, protection, flags, fd, start);
}
void *__wrap_mmap64(void *at, size_t bytes, int protection, int flags, int fd, off_t start) {
    return __wrap_mmap(at, bytes, protection, flags, fd, start);
}

/* NumPy's. This is its PyDataMem_Handler. */

static struct handler {
    char name[127], version;
    void *context;
    void *(*malloc)(void *, size_t), *(*calloc)(void *, size_t, size_t);
    void *(*realloc)(void *, void *, size_t);
} numpy;

static void *numpy_malloc(void *context, size_t bytes) {
    return fails(MEMORY) ? NULL : numpy.malloc(context, bytes);
}
static void *numpy_calloc(void *context, size_t n, size_t size) {
    return fails(MEMORY) ? NULL : numpy.calloc(context, n, size);
}

void failure_watch_numpy(struct handler *handler) {
    numpy = *handler;
    handler->malloc = numpy_malloc, handler->calloc = numpy_calloc;
}

/* Space: whatever makes a file longer, or a new name */

static bool lacks_space(int fd, off_t end) {
    struct stat status;
    return armed == SPACE && fd > 2 && !fstat(fd, &status) && S_ISREG(status.st_mode) &&
           (end < 0 || end > status.st_size) && fails(SPACE);
}

ssize_t write(int fd, const void *data, size_t bytes) {
    off_t end = armed == SPACE ? lseek(fd, 0, SEEK_CUR) + (off_t)bytes : 0;
    return lacks_space(fd, end) ? -1 : NEXT(write)(fd, data, bytes);
}
ssize_t pwrite64(int fd, const void *data, size_t bytes, off64_t at) {
    return lacks_space(fd, at + (off_t)bytes) ? -1 : NEXT(pwrite64)(fd, data, bytes, at);
}
ssize_t pwrite(int fd, const void *data, size_t bytes, off_t at) {
    return pwrite64(fd, data, bytes, at);
}
int fallocate(int fd, int mode, off_t start, off_t bytes) {
    return lacks_space(fd, -1) ? -1 : NEXT(fallocate)(fd, mode, start, bytes);
}
int fsync(int fd) { return lacks_space(fd, -1) ? -1 : 0; } /* the real one only takes time */
int linkat(int old_folder, const char *old, int folder, const char *path, int flags) {
    return fails(SPACE) ? -1 : NEXT(linkat)(old_folder, old, folder, path, flags);
}
int mkdir(const char *path, mode_t mode) { return fails(SPACE) ? -1 : NEXT(mkdir)(path, mode); }

/* Descriptors */

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    bool creates = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;
    mode_t mode = creates ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return fails(DESCRIPTORS) || (creates && fails(SPACE)) ? -1 : NEXT(open64)(path, flags, mode);
}
int open(const char *path, int flags, ...) __attribute__((alias("open64")));
int shm_open(const char *name, int flags, mode_t mode) {
    return fails(DESCRIPTORS) ? -1 : NEXT(shm_open)(name, flags, mode);
}
