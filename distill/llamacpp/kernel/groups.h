// Sorts a product's rows of input into groups that share a matrix.
//
// A dense product has one matrix for all rows. With experts, a token has a row for each expert that
// it chose.

#pragma once

#include "kernel.h"

typedef struct { int32_t expert, first, count; } Group;  // It covers that run of `Groups.rows`.

// This lies at the start of the scratch memory.
typedef struct { int64_t count; int32_t *rows, *owners; Group *groups; } Groups;

INLINE const struct ggml_tensor *choices_of(const struct ggml_tensor *node) { return node->src[2]; }

INLINE size_t groups_bytes(const struct ggml_tensor *node) {
    size_t per_row = 2 * sizeof(int32_t) + sizeof(Group);
    size_t counts = (node->src[0]->ne[2] + 1) * sizeof(int32_t);
    return divide_up(sizeof(Groups) + ggml_nrows(node) * per_row + counts, 128) * 128;
}

INLINE const float *input_of(const struct ggml_tensor *node, int64_t row) {
    const struct ggml_tensor *x = node->src[1];
    int64_t outer = row / node->ne[1];
    return at(x, row % node->ne[1] % x->ne[1], outer % node->ne[2], outer / node->ne[2]);
}

INLINE float *output_of(const struct ggml_tensor *node, int64_t row) {
    return (float *)node->data + row * node->ne[0];
}

// A negative expert stands for none, and gives zeros.
INLINE int32_t expert_of(const struct ggml_tensor *node, int64_t row) {
    const struct ggml_tensor *choices = choices_of(node);
    if (!choices) return 0;
    const char *chosen = at(choices, row / node->ne[1], 0, 0);
    return *(const int32_t *)(chosen + row % node->ne[1] * choices->nb[0]);
}

// Each matrix's rows are split evenly into groups of at most `largest`.
static inline void sort_rows(const struct ggml_tensor *node, int largest, Groups *into) {
    const int64_t rows = ggml_nrows(node), experts = node->src[0]->ne[2];
    *into = (Groups){0, (int32_t *)(into + 1)};
    into->owners = into->rows + rows;
    into->groups = (Group *)(into->owners + rows);
    int32_t *starts = memset(into->groups + rows, 0, (experts + 1) * sizeof(int32_t));
    for (int64_t row = 0; row < rows; row++) {
        into->owners[row] = -1;
        if (expert_of(node, row) >= 0) starts[expert_of(node, row) + 1]++;
        else memset(output_of(node, row), 0, node->nb[1]);
    }
    for (int64_t expert = 0; expert < experts; expert++) {
        int64_t count = starts[expert + 1], groups = divide_up(count, largest);
        starts[expert + 1] += starts[expert];
        for (int64_t n = 0; n < groups; n++) {
            int32_t first = starts[expert] + count * n / groups;
            int32_t end = starts[expert] + count * (n + 1) / groups;
            for (int32_t place = first; place < end; place++) into->owners[place] = into->count;
            into->groups[into->count++] = (Group){expert, first, end - first};
        }
    }
    for (int64_t row = 0; row < rows; row++)
        if (expert_of(node, row) >= 0) into->rows[starts[expert_of(node, row)]++] = row;
}
