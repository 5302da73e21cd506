/* LZ4's blocks, through the functions that the `lz4` package's extension exports. */
#pragma once

#include "base/layout.h"

const char *lz4_load(const char *library); /* NULL, or what went wrong */
bool lz4_is_loaded(void);
size_t lz4_pack(const char *from, size_t bytes, char *to); /* 0 unless it shrinks */
bool lz4_unpack(const char *from, size_t packed, char *to, size_t bytes);
