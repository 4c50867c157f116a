// Multiplies quantised weights, dense or experts', by any number of tokens.

#include "groups.h"
#include "tile.h"

enum { ITEM_BYTES = 1 << 14 };  // Weights in one item of work. Fewer would cost time in sharing.

typedef struct {
    Type type;
    void (*quantise)(const float *x, int64_t columns, Inputs into, int token);
    void (*tile)(const char *panel, int64_t columns, Inputs inputs, Floats *sums);
} Code;

#define DEFINE(name, ...) \
    static void quantise_##name(const float *x, int64_t columns, Inputs into, int token) { \
        quantise((Type){__VA_ARGS__}, x, columns, into, token); \
    } \
    static void tile_##name(const char *panel, int64_t columns, Inputs inputs, Floats *sums) { \
        tile((Type){__VA_ARGS__}, unpack_##name, panel, columns, inputs, sums); \
    }
#define LIST(name, ...) {{__VA_ARGS__}, quantise_##name, tile_##name},

EACH_TYPE(DEFINE)
static const Code CODES[] = {EACH_TYPE(LIST)};

typedef struct { const Code *code; const char *panels; bool inputs_are_ready; } Settings;

typedef struct {
    const struct ggml_tensor *node;
    Settings settings;
    Groups *groups;
    char *inputs;
    int64_t columns, panels, panel_bytes, panels_per_item, items_per_group;
} Job;

static Inputs inputs_of(const Job *job, Group group) {
    char *memory = job->inputs + group.first * token_bytes(job->columns);
    return inputs_at(memory, job->columns, group.count);
}

static void sort_item(const void *data, int64_t item, int thread) {
    const Job *job = data;
    sort_rows(job->node, GROUP, job->groups);
}

static void quantise_item(const void *data, int64_t place, int thread) {
    const Job *job = data;
    const Groups *groups = job->groups;
    if (groups->owners[place] < 0) return;
    Group group = groups->groups[groups->owners[place]];
    job->settings.code->quantise(input_of(job->node, groups->rows[place]), job->columns,
                                 inputs_of(job, group), place - group.first);
}

static void multiply_item(const void *data, int64_t item, int thread) {
    const Job *job = data;
    Group group = job->groups->groups[item / job->items_per_group];
    const int32_t *rows = job->groups->rows + group.first;
    const char *matrix = job->settings.panels + group.expert * job->panels * job->panel_bytes;
    int64_t first = item % job->items_per_group * job->panels_per_item;
    float *outs[GROUP];
    for (int token = 0; token < group.count; token++)
        outs[token] = output_of(job->node, rows[token]);
    for (int64_t panel = first; panel < least(first + job->panels_per_item, job->panels); panel++) {
        Floats sums[GROUP];
        for (int token = 0; token < group.count; token++)
            __builtin_prefetch(outs[token] + panel * LANES, 1, 2);
        job->settings.code->tile(
            matrix + panel * job->panel_bytes, job->columns, inputs_of(job, group), sums);
        int64_t left = job->node->ne[0] - panel * LANES;
        for (int token = 0; token < group.count; token++) {
            if (left >= LANES) store_floats(outs[token] + panel * LANES, sums[token]);
            else memcpy(outs[token] + panel * LANES, sums + token, left * sizeof(float));
        }
    }
}

static void multiply(const struct ggml_tensor *node, Workspace *workspace, Member me) {
    const struct ggml_tensor *weights = node->src[0];
    Job job = {
        node, *(const Settings *)settings_of(node),
        .groups = (Groups *)workspace->scratch, .inputs = workspace->scratch + groups_bytes(node),
        .columns = weights->ne[0], .panels = divide_up(weights->ne[1], LANES),
        .panel_bytes = LANES * weights->nb[1],
    };
    job.panels_per_item = divide_up(ITEM_BYTES, job.panel_bytes);
    job.items_per_group = divide_up(job.panels, job.panels_per_item);
    if (!choices_of(node)) {  // This thread's first weights arrive while the inputs are made ready.
        int64_t first = job.items_per_group * me.thread / me.threads * job.panels_per_item;
        for (int byte = 0; byte < BYTES_AHEAD; byte += 64)
            __builtin_prefetch(job.settings.panels + first * job.panel_bytes + byte);
    }
    if (!job.settings.inputs_are_ready) {
        share(&me, 1, sort_item, &job);
        share(&me, ggml_nrows(node), quantise_item, &job);
    }
    share_last(me, job.groups->count * job.items_per_group, multiply_item, &job);
}

bool take_product(struct ggml_tensor *node, Workspace *workspace) {
    if (!is_product(node)) return false;
    const struct ggml_tensor *weights = node->src[0];
    const Code *code = CODES;
    while (code->type.id != weights->type)
        if (++code == CODES + sizeof CODES / sizeof *CODES) return false;
    const char *panels = packed(weights, code->type.rest_is_last, workspace);
    size_t bytes = groups_bytes(node) + ggml_nrows(node) * token_bytes(weights->ne[0]);
    if (!panels || !reserve(workspace, bytes)) return false;
    Reading reading = {node->src[1], choices_of(node), weights->type};
    Settings settings = {code, panels, !memcmp(&reading, &workspace->quantised, sizeof reading)};
    workspace->quantised = reading;
    replace(node, workspace, multiply, &settings, sizeof settings);
    return true;
}
