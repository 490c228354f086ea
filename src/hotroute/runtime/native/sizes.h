/* Size expressions. They give what hotroute.core.sizes gives. */

#ifndef HOTROUTE_SIZES_H
#define HOTROUTE_SIZES_H

#include "form.h"

/* Fills `values`, one for each node, given the value of each symbol. */
hotroute_status evaluate(const Program *program, const Word *symbols, Word *values);

static inline Word listed(const Program *program, const Word *values, Range list, Word position) {
    return values[program->lists.rows[list.start + position]];
}

/* Numbers the float32 values in order, with both zeros at 0, so that an integer symbol can stand for one. */
Word ordinal_of(uint32_t bits);

/* The bytes of a dense array, or -1 if an axis is negative or they are past counting. */
Word dense_bytes(const hotroute_shape *shape, Word element_bytes);

#endif
