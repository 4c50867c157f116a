// What the kernel's files share.

#pragma once

#include "ggml.h"
#include "team.h"

#define EXPORTED __attribute__((visibility("default")))

typedef struct Store Store;  // A model's packed weights.

// What decides a product's quantised inputs.
typedef struct { const struct ggml_tensor *tokens, *choices; int64_t type; } Reading;

// One context's state. Its team lies right after it.
typedef struct {
    _Alignas(Team) Store *store;
    Team *team;
    int threads;
    char *scratch;  // Every operation uses it from its start.
    size_t scratch_bytes;
    // What the scratch memory will hold, as a graph's nodes are shown in order.
    _Alignas(64) Reading quantised;
} Workspace;

typedef void Operation(const struct ggml_tensor *node, Workspace *workspace, Member me);

// graph.c

// Makes `node` run `operation`, with settings that `settings_of` gives back.
void replace(struct ggml_tensor *node, Workspace *workspace, Operation *operation,
             const void *settings, size_t bytes);
const void *settings_of(const struct ggml_tensor *node);
bool reserve(Workspace *workspace, size_t bytes);

// Each of these takes a node over if it can, and otherwise leaves it to llama.cpp.

bool take_product(struct ggml_tensor *node, Workspace *workspace);
bool take_float_product(struct ggml_tensor *node, Workspace *workspace);
bool take_attention(struct ggml_tensor *node, Workspace *workspace);

// packing.c

// The weights in panels of LANES rows, or NULL if there is no memory for them.
const char *packed(const struct ggml_tensor *weights, bool rest_is_last, Workspace *workspace);

INLINE void *at(const struct ggml_tensor *tensor, int64_t i, int64_t j, int64_t k) {
    return (char *)tensor->data + i * tensor->nb[1] + j * tensor->nb[2] + k * tensor->nb[3];
}

// A model's own tensor, as opposed to a cache, an input or an adapter. One with an `extra` was
// repacked by llama.cpp.
INLINE bool is_weight(const struct ggml_tensor *tensor) {
    const char *suffix = strrchr(tensor->name, '.');
    return tensor->op == GGML_OP_NONE && !tensor->extra && ggml_is_contiguous(tensor)
        && suffix && !strcmp(suffix, ".weight");
}

// A product of a model's matrix, or of its experts' matrices, with rows of float32.
INLINE bool is_product(const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0], *tokens = node->src[1];
    bool dense = node->op == GGML_OP_MUL_MAT && ggml_is_matrix(weights)
              && node->op_params[1] == GGML_HINT_NONE;
    return (dense || node->op == GGML_OP_MUL_MAT_ID) && is_weight(weights) && !ggml_is_empty(node)
        && tokens->type == GGML_TYPE_F32 && tokens->nb[0] == sizeof(float)
        && ggml_is_contiguous(node);
}
