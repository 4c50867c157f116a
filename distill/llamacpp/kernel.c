// Puts our operations into llama.cpp's graphs.

#include <string.h>

#include "ggml.h"

bool suits_multiply(const struct ggml_tensor *node);
bool suits_attend(const struct ggml_tensor *node);
void multiply(struct ggml_tensor *node, int thread, int threads, void *unused);
void attend(struct ggml_tensor *node, int thread, int threads, void *bits_of_scale);

static void replace(struct ggml_tensor *node, ggml_custom_op_t operation, void *argument) {
    _Alignas(64) char memory[1024];
    struct ggml_context *context = ggml_init((struct ggml_init_params){sizeof memory, memory, true});
    const struct ggml_tensor *custom = ggml_custom_4d(
        context, GGML_TYPE_F32, 1, 1, 1, 1, NULL, 0, operation, GGML_N_TASKS_MAX, argument);
    node->op = custom->op;
    memcpy(node->op_params, custom->op_params, sizeof node->op_params);
    ggml_free(context);
}

// An eval callback. llama.cpp shows it each node before computing any; it asks to see no result.
bool take_over(struct ggml_tensor *node, bool asking, void *unused) {
    (void)unused;
    if (asking && suits_multiply(node)) replace(node, multiply, NULL);
    if (asking && suits_attend(node)) replace(node, attend, (void *)(intptr_t)node->op_params[0]);
    return false;
}
