// Gives llama.cpp's threads the AMX tile shapes that its code expects.

#include "ggml-cpu.h"

static const struct {
    uint8_t palette, unused[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} SHAPES = {1, {0}, {64, 64, 32, 32, 64, 64, 64, 64}, {8, 8, 16, 16, 16, 16, 16, 16}};

static void load(struct ggml_tensor *result, int thread, int threads, void *unused) {
    __asm__ volatile("ldtilecfg %0" : : "m"(SHAPES));
}

// As a graph, so that it runs on whichever threads ggml uses.
void restore(int threads) {
    _Alignas(64) char memory[4096];
    struct ggml_context *context = ggml_init((struct ggml_init_params){sizeof memory, memory});
    struct ggml_cgraph *graph = ggml_new_graph_custom(context, 1, false);
    ggml_build_forward_expand(graph, ggml_custom_4d(
        context, GGML_TYPE_F32, 1, 1, 1, 1, NULL, 0, load, GGML_N_TASKS_MAX, NULL));
    struct ggml_cplan plan = ggml_graph_plan(graph, threads, NULL);
    ggml_graph_compute(graph, &plan);
    ggml_free(context);
}
