/* Ring: a seat in a segment whose body is a ring. */
#pragma once

#include "python/binding.h"

extern PyTypeObject RingType;
