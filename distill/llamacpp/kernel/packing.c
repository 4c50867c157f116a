// Copies a model's quantised matrices into panels, each when it is first used.
//
// A panel holds LANES rows, block by block. Within a block, each vector has one word of every row.

#define _GNU_SOURCE
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "kernel.h"

// Tensors lie side by side in large mappings, which the system can back with huge pages.
enum { HUGE_PAGE = 1 << 21, SLAB = 1 << 27 };

typedef struct Slab { struct Slab *previous; size_t bytes, used; } Slab;

typedef struct {
    char name[GGML_MAX_NAME];
    enum ggml_type type;
    int64_t shape[GGML_MAX_DIMS];
    char *panels;
    const void *released;  // The original whose pages were last given back.
} Entry;

struct Store { pthread_mutex_t lock; void *entries; Slab *slab; };

typedef struct {
    const struct ggml_tensor *weights;
    bool rest_is_last;
    char *panels;
    Workspace *workspace;
} Job;

EXPORTED Store *open_store(void) {
    Store *store = calloc(1, sizeof *store);
    if (store) pthread_mutex_init(&store->lock, NULL);
    return store;
}

EXPORTED void close_store(Store *store) {
    tdestroy(store->entries, free);
    for (Slab *slab = store->slab, *previous; slab; slab = previous) {
        previous = slab->previous;
        munmap(slab, slab->bytes);
    }
    free(store);
}

static char *claim(Store *store, size_t bytes) {
    Slab *slab = store->slab;
    if (!slab || slab->used + bytes > slab->bytes) {
        size_t size = divide_up(greatest(SLAB, bytes + 128), HUGE_PAGE) * HUGE_PAGE;
        slab = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (slab == MAP_FAILED) return NULL;
        madvise(slab, size, MADV_HUGEPAGE);
        *slab = (Slab){store->slab, size, 128};
        store->slab = slab;
    }
    char *start = (char *)slab + slab->used;
    slab->used += divide_up(bytes, 128) * 128;
    return start;
}

static int64_t count_panels(const struct ggml_tensor *weights) {
    return divide_up(weights->ne[1], LANES) * weights->ne[2];
}

// A matrix's last row is repeated to fill its last panel.
static void pack_panel(const void *data, int64_t panel, int thread) {
    const Job *job = data;
    const struct ggml_tensor *weights = job->weights;
    const int64_t per_matrix = divide_up(weights->ne[1], LANES), length = weights->nb[1];
    const int size = weights->nb[0], words = size / 4, rest = size % 4;
    const int words_at = job->rest_is_last ? 0 : rest, rest_at = job->rest_is_last ? 4 * words : 0;
    const char *rows[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        int64_t row = least(panel % per_matrix * LANES + lane, weights->ne[1] - 1);
        rows[lane] = at(weights, row, panel / per_matrix, 0);
    }
    char *out = job->panels + panel * length * LANES;
    for (int64_t block = 0; block < length; block += size, out += size * LANES) {
        for (int line = 0; line < size * LANES; line += 64)
            __builtin_prefetch(rows[LANES - 1] + length + block * LANES + line);
        for (int next = 0; next < words; next += 4) {
            Words four[4];
            int first = least(next, words - 4);
            transpose(rows, block + words_at + 4 * first, four);
            UNROLLED for (int k = 0; k < 4; k++)
                store_floats(out + (first + k) * sizeof(Words), (Floats)four[k]);
        }
        char *scales = out + words * sizeof(Words);
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            if (rest == 2) memcpy(scales + 2 * lane, rows[lane] + block + rest_at, 2);
            if (rest == 1) scales[lane] = rows[lane][block + rest_at];
        }
    }
}

static void pack_share(struct ggml_tensor *unused, int thread, int threads, void *data) {
    const Job *job = data;
    Member me = {job->workspace->team, thread, threads};
    share_last(me, count_panels(job->weights), pack_panel, job);
}

// It runs as a graph, to use the threads that ggml already has.
static void pack(Job job) {
    _Alignas(64) char memory[4096];
    struct ggml_context *context = ggml_init((struct ggml_init_params){sizeof memory, memory});
    struct ggml_cgraph *graph = ggml_new_graph_custom(context, 1, false);
    ggml_build_forward_expand(graph, ggml_custom_4d(
        context, GGML_TYPE_F32, 1, 1, 1, 1, NULL, 0, pack_share, GGML_N_TASKS_MAX, &job));
    struct ggml_cplan plan = ggml_graph_plan(graph, job.workspace->threads, NULL);
    ggml_graph_compute(graph, &plan);
    ggml_free(context);
}

// The file's pages stop counting as ours. They come back by themselves if anything reads them.
static void release(const struct ggml_tensor *weights, const char *panels) {
    if (!weights->buffer || strcmp(ggml_backend_buffer_name(weights->buffer), "CPU_Mapped")) return;
    const int64_t page = getpagesize(), address = (intptr_t)weights->data;
    char *start = (char *)(divide_up(address, page) * page);
    int64_t bytes = ((char *)weights->data + ggml_nbytes(weights) - start) / page * page;
    if (bytes <= 0) return;
    madvise(start, bytes, MADV_RANDOM);  // Otherwise reading a neighbour would map them again.
    if (madvise(start, bytes, MADV_DONTNEED) == 0) return;
    munlock(start, bytes);  // The user had them locked, so the copy is locked instead.
    madvise(start, bytes, MADV_DONTNEED);
    mlock(panels, ggml_nbytes(weights));
}

static int by_name(const void *a, const void *b) { return strcmp(a, b); }

static Entry *find_or_pack(Store *store, Job job) {
    const struct ggml_tensor *weights = job.weights;
    Entry **found = tfind(weights->name, &store->entries, by_name);
    if (found) {
        bool same = (*found)->type == weights->type
                 && !memcmp((*found)->shape, weights->ne, sizeof weights->ne);
        return same ? *found : NULL;
    }
    job.panels = claim(store, count_panels(weights) * LANES * weights->nb[1]);
    Entry *entry = job.panels ? malloc(sizeof *entry) : NULL;
    if (!entry) return NULL;
    *entry = (Entry){.type = weights->type, .panels = job.panels};
    memcpy(entry->name, weights->name, sizeof entry->name);
    memcpy(entry->shape, weights->ne, sizeof entry->shape);
    pack(job);
    if (tsearch(entry, &store->entries, by_name)) return entry;
    free(entry);
    return NULL;
}

const char *packed(const struct ggml_tensor *weights, bool rest_is_last, Workspace *workspace) {
    Store *store = workspace->store;
    pthread_mutex_lock(&store->lock);
    Entry *entry = find_or_pack(store, (Job){weights, rest_is_last, NULL, workspace});
    if (entry && entry->released != weights->data) {
        release(weights, entry->panels);
        entry->released = weights->data;
    }
    pthread_mutex_unlock(&store->lock);
    return entry ? entry->panels : NULL;
}
