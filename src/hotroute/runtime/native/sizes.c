#include "sizes.h"

#include <math.h>

#define SIGN 0x80000000u

typedef union {
    Word word;
    double real;
} Value;

Word ordinal_of(uint32_t bits) { return bits < SIGN ? (Word)bits : (Word)SIGN - bits; }

static double from_ordinal(Word ordinal) {
    union {
        uint32_t bits;
        float real;
    } value = {ordinal >= 0 ? (uint32_t)ordinal : SIGN - (uint32_t)ordinal};
    return value.real;
}

static double real_result(Word op, Value left, Value right) {
    double a = left.real, b = right.real;
    switch (op) {
    case OP_INTEGER: return (double)left.word;
    case OP_ORDINAL: return from_ordinal(left.word);
    case OP_NARROW: return (float)a;
    case OP_NEGATE: return -a;
    case OP_SQRT: return sqrt(a);
    case OP_FLOOR: return floor(a);
    case OP_CEIL: return ceil(a);
    case OP_ROUND: return rint(a);
    case OP_FADD: return a + b;
    case OP_FSUBTRACT: return a - b;
    case OP_FMULTIPLY: return a * b;
    case OP_FDIVIDE: return a / b;
    case OP_FMIN: return a < b || isnan(a) ? a : b;
    case OP_FMAX: return a > b || isnan(a) ? a : b;
    case OP_LESS: return a < b;
    default: return a <= b;
    }
}

/* False if it overflows. Division rounds down, and that by an empty axis gives a value that nothing reads. */
static bool integer_result(Word op, Value left, Word b, Word *result) {
    Word a = left.word;
    switch (op) {
    case OP_ADD: return !__builtin_add_overflow(a, b, result);
    case OP_MULTIPLY: return !__builtin_mul_overflow(a, b, result);
    case OP_DIVIDE:
        if (b == -1) return !__builtin_mul_overflow(a, b, result);
        return *result = b ? a / b - (a % b && (a < 0) != (b < 0)) : a, true;
    case OP_MIN: return *result = a < b ? a : b, true;
    case OP_MAX: return *result = a > b ? a : b, true;
    default: return *result = isnan(left.real) ? 0 : (Word)fmax(fmin(left.real, INT32_MAX), -INT32_MAX), true;
    }
}

hotroute_status evaluate(const Program *program, const Word *symbols, Word *values) {
    Word *result = values;
    EACH(node, program->nodes) {
        if (node->op <= OP_SYMBOL) *result = node->op == OP_SYMBOL ? symbols[node->left] : node->left;
        else if (node->op >= OP_INTEGER)
            *result =
                (Value){.real = real_result(node->op, (Value){values[node->left]}, (Value){values[node->right]})}.word;
        else if (!integer_result(node->op, (Value){values[node->left]}, values[node->right], result))
            return invalid("A size does not fit 64 bits at these shapes; use smaller inputs");
        result++;
    }
    return HOTROUTE_OK;
}

Word dense_bytes(const hotroute_shape *shape, Word element_bytes) {
    Word bytes = element_bytes;
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->sizes[axis] < 0 || __builtin_mul_overflow(bytes, shape->sizes[axis], &bytes)) return -1;
    return bytes;
}
