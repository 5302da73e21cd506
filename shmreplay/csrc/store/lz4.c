#include "store/lz4.h"

#include <dlfcn.h>

static void *(*init_stream)(void *state, size_t bytes);
static int (*compress)(void *state, const char *from, char *to, int bytes, int room, int speed);
static int (*decompress)(const char *from, char *to, int packed, int room);

typedef u64 stream[2100]; /* LZ4 asks for 16,416 bytes, and init_stream refuses too few */

const char *lz4_load(const char *library) {
    void *handle = dlopen(library, RTLD_LAZY);
    if (!handle || !(init_stream = dlsym(handle, "LZ4_initStream")) ||
        !(compress = dlsym(handle, "LZ4_compress_fast_continue")))
        return dlerror();
    stream state;
    if (!init_stream(state, sizeof state)) return "its state has grown";
    return (decompress = dlsym(handle, "LZ4_decompress_safe")) ? NULL : dlerror();
}

bool lz4_is_loaded(void) { return decompress; }

/* The calls that `lz4.block.compress` makes, so that a `ratio` which was measured with it holds. */
size_t lz4_pack(const char *from, size_t bytes, char *to) {
    stream state;
    int packed =
        compress(init_stream(state, sizeof state), from, to, (int)bytes, (int)bytes - 1, 1);
    return packed > 0 ? (size_t)packed : 0;
}

bool lz4_unpack(const char *from, size_t packed, char *to, size_t bytes) {
    return decompress(from, to, (int)packed, (int)bytes) == (int)bytes;
}
