// Puts our operations into llama.cpp's graphs.

#include <assert.h>
#include <stdlib.h>

#include "kernel.h"

// ggml's own parameters of a custom operation leave room for ours.
typedef struct { char ggmls[24]; Operation *operation; char settings[32]; } Parameters;
static_assert(sizeof(Parameters) == GGML_MAX_OP_PARAMS, "ggml's parameters have changed");

static void run(struct ggml_tensor *node, int thread, int threads, void *data) {
    Workspace *workspace = data;
    Member me = {workspace->team, thread, least(threads, workspace->threads)};
    if (thread == 0) workspace->quantised = (Reading){0};  // The next graph starts afresh.
    if (thread < me.threads) ((const Parameters *)node->op_params)->operation(node, workspace, me);
}

void replace(struct ggml_tensor *node, Workspace *workspace, Operation *operation,
             const void *settings, size_t bytes) {
    _Alignas(64) char memory[1024];
    struct ggml_init_params without_data = {sizeof memory, memory, true};
    struct ggml_context *context = ggml_init(without_data);
    const struct ggml_tensor *custom = ggml_custom_4d(
        context, GGML_TYPE_F32, 1, 1, 1, 1, NULL, 0, run, GGML_N_TASKS_MAX, workspace);
    Parameters parameters = {.operation = operation};
    memcpy(parameters.ggmls, custom->op_params, sizeof parameters.ggmls);
    memcpy(parameters.settings, settings, bytes);
    memcpy(node->op_params, &parameters, sizeof parameters);
    node->op = custom->op;
    ggml_free(context);
}

const void *settings_of(const struct ggml_tensor *node) {
    return ((const Parameters *)node->op_params)->settings;
}

bool reserve(Workspace *workspace, size_t bytes) {
    if (bytes <= workspace->scratch_bytes) return true;
    void *larger;
    if (posix_memalign(&larger, 128, bytes)) return false;
    free(workspace->scratch);
    workspace->scratch = larger;
    workspace->scratch_bytes = bytes;
    return true;
}

EXPORTED Workspace *open_workspace(Store *store, int threads) {
    Workspace *workspace = aligned_alloc(_Alignof(Team), sizeof *workspace + team_bytes(threads));
    if (!workspace) return NULL;
    *workspace = (Workspace){store, memset(workspace + 1, 0, team_bytes(threads)), threads};
    return workspace;
}

EXPORTED void close_workspace(Workspace *workspace) {
    free(workspace->scratch);
    free(workspace);
}

// An eval callback. llama.cpp shows it every node before computing any; it asks to see no result.
EXPORTED bool take_over(struct ggml_tensor *node, bool asking, void *data) {
    Workspace *workspace = data;
    if (!asking || !(node->flags & GGML_TENSOR_FLAG_COMPUTE)) return false;
    bool multiplies = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
    if (!multiplies && node->op != GGML_OP_FLASH_ATTN_EXT) return false;
    if (take_product(node, workspace)) return false;
    if (take_float_product(node, workspace) || take_attention(node, workspace))
        workspace->quantised = (Reading){0};
    return false;
}
