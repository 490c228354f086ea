#include "form.h"

#include <stdlib.h>

enum { FORM_VERSION = 1 };

#define MOST_BYTES ((Word)1 << MOST_BYTES_LOG2)

typedef struct {
    const Word *at, *end;
} Cursor;

/* Null if what comes next is not a table of such rows. */
static const void *take_rows(Cursor *cursor, size_t row_bytes, Word *count) {
    if (cursor->end - cursor->at < 2) return NULL;
    Word rows = cursor->at[0], width = (Word)(row_bytes / sizeof(Word));
    const Word *first = cursor->at + 2;
    if (rows < 0 || rows > (cursor->end - first) / width || (rows && cursor->at[1] != width)) return NULL;
    cursor->at = first + (*count = rows) * width;
    return first;
}

#define TAKE(cursor, table) ((table).rows = take_rows(cursor, sizeof *(table).rows, &(table).count))

#define ENSURE(condition)                                                          \
    do {                                                                           \
        if (!(condition)) return damaged("its native form breaks %s", #condition); \
    } while (0)

static bool below(Word index, Word count) { return index >= 0 && index < count; }
static bool within(Range range, Word count) {
    return below(range.start, count + 1) && below(range.count, count - range.start + 1);
}
static bool is_text(const Form *form, Text text) { return below(text, form->text_bytes); }
static bool is_size(const Program *program, Size size) { return below(size, program->nodes.count); }

static bool is_list(const Program *program, Range list, Word count) {
    return within(list, program->lists.count) && list.count == count;
}

static bool is_address(const Form *form, Address address) {
    if (!below(address.base, BASE_TENSORS + form->tensors.count)) return false;
    Word tensor = address.base - BASE_TENSORS;
    return below(address.offset,
                 1 + (tensor < 0 ? form->header->bytes[address.base] : form->tensors.rows[tensor].max_bytes));
}

static hotroute_status check_tensors(const Form *form) {
    Word role = HOTROUTE_INPUT;
    EACH(tensor, form->tensors) {
        ENSURE(is_text(form, tensor->name) && tensor->role >= role && tensor->role <= ROLE_INTERNAL);
        role = tensor->role;
        ENSURE(below(tensor->rank, HOTROUTE_MAX_RANK + 1) && below(tensor->max_bytes, MOST_BYTES));
        ENSURE(below(tensor->type, HOTROUTE_FLOAT8_E4M3 + 1) && tensor->element_bytes > 0 &&
               tensor->element_bytes <= 8);
        ENSURE(!tensor->decides ||
               (role == HOTROUTE_INPUT && tensor->element_bytes == (tensor->type == HOTROUTE_INT64 ? 8 : 4)));
        if (tensor->spare == NONE) continue;
        ENSURE(role == HOTROUTE_STATE && below(tensor->spare, form->tensors.count));
        const Tensor *spare = &form->tensors.rows[tensor->spare];
        ENSURE(spare->role == ROLE_INTERNAL && spare->max_bytes == tensor->max_bytes);
    }
    return HOTROUTE_OK;
}

static hotroute_status check_sizes(const Form *form, const Program *program) {
    EACH(symbol, program->symbols) ENSURE(is_text(form, symbol->name));
    EACH(node, program->nodes) {
        Word earlier = node - program->nodes.rows;
        ENSURE(below(node->op, OP_COUNT));
        if (node->op == OP_SYMBOL) ENSURE(below(node->left, program->symbols.count));
        if (node->op > OP_SYMBOL) ENSURE(below(node->left, earlier) && below(node->right, earlier));
    }
    EACH(size, program->lists) ENSURE(is_size(program, *size));
    EACH(size, program->lengths) ENSURE(is_size(program, *size));
    ENSURE(4 * program->lengths.count <= form->header->bytes[BASE_LENGTHS]);
    EACH(guard, program->guards) ENSURE(is_size(program, guard->value) && is_text(form, guard->reason));
    ENSURE(program->shapes.count == form->tensors.count);
    EACH(shapes, program->shapes) {
        const Tensor *tensor = &form->tensors.rows[shapes - program->shapes.rows];
        Word state_rank = tensor->role == HOTROUTE_STATE ? tensor->rank : 0;
        ENSURE(is_list(program, shapes->axes, tensor->rank) && within(shapes->values, program->lists.count));
        ENSURE(is_list(program, shapes->initial, state_rank) && is_list(program, shapes->next, state_rank));
        ENSURE(!shapes->values.count || tensor->decides);
    }
    return HOTROUTE_OK;
}

static hotroute_status check_operands(const Form *form, const Program *program) {
    EACH(check, program->checks)
        ENSURE(below(check->offset, form->header->bytes[BASE_FAULTS] - 3) && !(check->offset % 4) &&
               is_text(form, check->message));
    EACH(map, program->maps) {
        Word rank = map->shape.count, corners = map->is_im2col ? rank - 2 : 0;
        ENSURE(rank > 0 && rank <= MOST_MAP_AXES && is_address(form, map->address) && is_size(program, map->span));
        ENSURE(is_list(program, map->shape, rank) && is_list(program, map->pitches, rank));
        ENSURE(is_list(program, map->box, map->is_im2col ? 2 : rank) && is_list(program, map->steps, rank));
        ENSURE(is_list(program, map->lower, corners) && is_list(program, map->upper, corners));
    }
    EACH(gemm, program->gemms) {
        for (const Matrix *matrix = gemm->matrices; matrix < gemm->matrices + 4; matrix++) {
            ENSURE(is_address(form, matrix->address) && below(matrix->element_bytes, 9));
            ENSURE(is_size(program, matrix->inner) && is_size(program, matrix->outer) &&
                   is_size(program, matrix->pitch));
        }
        ENSURE(is_address(form, gemm->bias) && is_address(form, gemm->scales) && is_address(form, gemm->workspace));
        ENSURE(below(gemm->workspace_bytes, MOST_BYTES));
        ENSURE(is_address(form, (Address){gemm->workspace.base, gemm->workspace.offset + gemm->workspace_bytes}));
    }
    EACH(argument, program->arguments) {
        ENSURE(is_address(form, argument->address) && is_size(program, argument->value));
        ENSURE(argument->map == NONE || below(argument->map, program->maps.count));
    }
    return HOTROUTE_OK;
}

static hotroute_status check_steps(const Form *form, const Program *program) {
    EACH(step, program->steps) {
        ENSURE(step->gemm == NONE ? below(step->kernel, form->kernels.count) : below(step->gemm, program->gemms.count));
        for (int axis = 0; axis < 3; axis++) ENSURE(is_size(program, step->grid[axis]));
        ENSURE(within(step->arguments, program->arguments.count) && within(step->edges, program->edges.count));
        ENSURE(below(step->stream, MOST_STREAMS));
        for (Word edge = 0; edge < step->edges.count; edge++)
            ENSURE(below(program->edges.rows[step->edges.start + edge], step - program->steps.rows));
    }
    return HOTROUTE_OK;
}

static hotroute_status read_program(const Form *form, Cursor *cursor, Program *program) {
    ENSURE(TAKE(cursor, program->symbols) && TAKE(cursor, program->nodes) && TAKE(cursor, program->lists) &&
           TAKE(cursor, program->shapes) && TAKE(cursor, program->guards) && TAKE(cursor, program->lengths) &&
           TAKE(cursor, program->checks) && TAKE(cursor, program->maps) && TAKE(cursor, program->gemms) &&
           TAKE(cursor, program->arguments) && TAKE(cursor, program->edges) && TAKE(cursor, program->steps));
    TRY(check_sizes(form, program));
    TRY(check_operands(form, program));
    return check_steps(form, program);
}

hotroute_status form_open(Form *form, void *words, size_t bytes) {
    *form = (Form){.words = words};
    Cursor cursor = {words, (Word *)words + bytes / sizeof(Word)};
    ENSURE(cursor.at < cursor.end);
    if (*cursor.at++ != FORM_VERSION)
        return fail(HOTROUTE_UNSUPPORTED_PLAN,
                    "The plan comes from a newer hotroute than this libhotroute, " HOTROUTE_VERSION
                    "; upgrade the library, or build the plan again");
    TABLE(Word) text;
    ENSURE(TAKE(&cursor, text) && text.count);
    form->text = (const char *)text.rows, form->text_bytes = text.count * (Word)sizeof(Word);
    ENSURE(!form->text[form->text_bytes - 1]);
    if (*form->text) return fail(HOTROUTE_UNSUPPORTED_PLAN, "The native runtime cannot run this plan: %s", form->text);

    TABLE(Header) headers;
    ENSURE(TAKE(&cursor, headers) && headers.count == 1 && TAKE(&cursor, form->kernels) &&
           TAKE(&cursor, form->tensors));
    const Header *header = form->header = headers.rows;
    ENSURE(header->profiles > 0 && header->profiles <= header->programs && header->programs <= cursor.end - cursor.at);
    for (int base = 0; base < BASE_TENSORS; base++) ENSURE(below(header->bytes[base], MOST_BYTES));
    ENSURE(header->bytes[BASE_FAULTS] <= (Word)bytes * 16 && header->bytes[BASE_LENGTHS] <= (Word)bytes);
    ENSURE(below(header->arena_bytes, MOST_BYTES));
    EACH(kernel, form->kernels) ENSURE(is_text(form, kernel->member) && is_text(form, kernel->entry));
    TRY(check_tensors(form));

    Program *programs = calloc((size_t)header->programs, sizeof *programs);
    if (!(form->programs.rows = programs)) return no_memory();
    while (form->programs.count < header->programs) TRY(read_program(form, &cursor, &programs[form->programs.count++]));
    ENSURE(cursor.at == cursor.end);
    return HOTROUTE_OK;
}

void form_close(Form *form) {
    free((void *)form->programs.rows);
    free(form->words);
}
