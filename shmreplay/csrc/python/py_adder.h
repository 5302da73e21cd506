/* Adder: the base of ReplayBuffer that makes `add` one call into C. */
#pragma once

#include "python/binding.h"

extern PyTypeObject AdderType, QueueAdderType;
