#pragma once

#include <stddef.h>

/* Raises n numbers to one power, in place, several times as fast as powf would. Each number must be
 * normal and positive, and its result within 2 ** ±1000. The relative error is below 1e-10. */
void raise_all(double *numbers, size_t n, double power);
