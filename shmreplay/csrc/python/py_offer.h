/* Offer: some of a queue's rows, which a consumer copies and makes ready before it removes them. */
#pragma once

#include "python/py_seats.h"

extern PyTypeObject OfferType;

PyObject *py_offer(Ring *self, PyObject *const *args, Py_ssize_t nargs);
