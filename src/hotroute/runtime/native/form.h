/* The flat form of a plan, which hotroute.plan.flat writes as the member native.bin.
 *
 * It is 64-bit words: a version, and then tables, each of which is a row count, a row width and the rows. The text,
 * the header, the kernels and the tensors come first, and then the tables of each program. Once `form_open` has
 * passed it, every index and range in it is in bounds.
 */

#ifndef HOTROUTE_FORM_H
#define HOTROUTE_FORM_H

#include "error.h"

typedef int64_t Word;
typedef Word Text; /* An offset into the text. */
typedef Word Size; /* The number of a node. */

enum { NONE = -1, MOST_STREAMS = 4, MOST_MAP_AXES = 5, MOST_BYTES_LOG2 = 48 };

typedef struct {
    Word start, count;
} Range;

/* What addresses are relative to. Tensor n is base BASE_TENSORS + n. */
enum { BASE_NULL, BASE_WEIGHTS, BASE_ARENA, BASE_COUNTERS, BASE_FAULTS, BASE_LENGTHS, BASE_ONES, BASE_TENSORS };

typedef struct {
    Word base, offset;
} Address;

typedef struct {
    Word capability, cublaslt_version, programs, profiles;
    Word moves; /* A run changes the state's shapes or addresses, so the host takes part in each. */
    Word arena_bytes; /* For the profiles. The programs after them are general forms, which may need far more. */
    Word bytes[BASE_TENSORS];
} Header;

typedef struct {
    Text member, entry;
    Word threads, shared;
} Binary;

enum { ROLE_INTERNAL = HOTROUTE_STATE + 1 /* An output that only the context sees. These come last. */ };

typedef struct {
    Text name;
    Word role, type, element_bytes, decides, max_bytes;
    Word spare; /* The tensor that this state trades memory with after each run, or NONE. */
    Word rank, shape[HOTROUTE_MAX_RANK];
    Word least[HOTROUTE_MAX_RANK];    /* The shape of state that has been reset. */
    Word capacity[HOTROUTE_MAX_RANK]; /* Of the array that the state is the corner of, or NONE if it fills the axis. */
} Tensor;

typedef struct {
    Text name;
    Word bounds[3]; /* By hotroute_bound. */
    Word in_calls;  /* Whether a graph holds its value. */
} Symbol;

/* Those from OP_INTEGER on give doubles. */
enum {
    OP_CONSTANT, OP_SYMBOL, OP_ADD, OP_MULTIPLY, OP_DIVIDE, OP_MIN, OP_MAX, OP_TRUNCATE,
    OP_INTEGER, OP_ORDINAL, OP_NARROW, OP_NEGATE, OP_SQRT, OP_FLOOR, OP_CEIL, OP_ROUND,
    OP_FADD, OP_FSUBTRACT, OP_FMULTIPLY, OP_FDIVIDE, OP_FMIN, OP_FMAX, OP_LESS, OP_LESS_EQUAL, OP_COUNT
};

/* `left` is a constant's value or a symbol's number. Otherwise the operands are earlier nodes. */
typedef struct {
    Word op, left, right;
} Node;

/* One for each tensor. Each is a range of `lists`, and the last two are for state. */
typedef struct {
    Range axes, values, initial, next;
} Shapes;

typedef struct {
    Size value;
    Word at_least;
    Text reason;
} Guard;

typedef struct {
    Word offset; /* Of its flag, in BASE_FAULTS. */
    Text message;
} Check;

/* The arguments of cuTensorMapEncodeTiled. For im2col, `box` is the channels and the pixels. */
typedef struct {
    Address address;
    Word type, swizzle, is_im2col;
    Size span;
    Range shape, pitches, box, steps, lower, upper;
} Map;

typedef struct {
    Address address;
    Word type, element_bytes, transposed;
    Size inner, outer, pitch;
} Matrix;

typedef struct {
    Matrix matrices[4]; /* cuBLASLt's A, B, C and D. */
    Word compute, epilogue, has_addend;
    Address bias, scales, workspace;
    Word workspace_bytes, has_algorithm, algorithm[8];
} Gemm;

/* One parameter of a kernel: a tensor map, or else the sum of an address and a size. */
typedef struct {
    Word bytes;
    Address address;
    Size value;
    Word map;
} Argument;

/* A kernel or a gemm. It is skipped if its grid is empty. */
typedef struct {
    Word kernel, gemm;
    Size grid[3];
    Range arguments;
    Word stream;
    Range edges;       /* The steps that it follows. */
    Word dependent;    /* It may start before the kernel ahead of it ends. */
    Word programmatic; /* In a graph too. */
} Step;

#define TABLE(Row)       \
    struct {             \
        const Row *rows; \
        Word count;      \
    }
#define EACH(row, table) for (__auto_type row = (table).rows; row < (table).rows + (table).count; row++)

typedef struct {
    TABLE(Symbol) symbols;
    TABLE(Node) nodes;
    TABLE(Size) lists;
    TABLE(Shapes) shapes;
    TABLE(Guard) guards;
    TABLE(Size) lengths;
    TABLE(Check) checks;
    TABLE(Map) maps;
    TABLE(Gemm) gemms;
    TABLE(Argument) arguments;
    TABLE(Word) edges;
    TABLE(Step) steps;
} Program;

typedef struct {
    void *words;
    const char *text;
    Word text_bytes;
    const Header *header;
    TABLE(Binary) kernels;
    TABLE(Tensor) tensors;
    TABLE(Program) programs;
} Form;

/* Takes ownership of `words`. Whether or not this fails, `form_close` must follow. */
hotroute_status form_open(Form *form, void *words, size_t bytes);
void form_close(Form *form);

#endif
