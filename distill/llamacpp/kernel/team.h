// How a context's threads share one operation.
//
// Each thread starts on its own run of the items, so that it reads memory in order. Once that is
// done it takes items from the others, so that no core waits for a slower one.

#pragma once

#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>

#include "simd.h"

enum { MOST_PHASES = 3, SPINS_PER_YIELD = 1 << 12 };

// Every counter has a cache line of its own.
typedef struct { _Alignas(128) atomic_long value; } Counter;

// All counters are zero between operations.
typedef struct {
    Counter finished[MOST_PHASES], departed;
    Counter taken[];  // by thread and phase
} Team;

// One thread's place in an operation.
typedef struct { Team *team; int thread, threads, phase; } Member;

typedef void Work(const void *job, int64_t item, int thread);

INLINE size_t team_bytes(int threads) {
    return sizeof(Team) + threads * MOST_PHASES * sizeof(Counter);
}

// Returns how many of the items this thread did.
INLINE int64_t take_items(Member me, int64_t count, Work work, const void *job) {
    int64_t done = 0;
    for (int turn = 0; turn < me.threads; turn++) {
        int owner = (me.thread + turn) % me.threads;
        atomic_long *taken = &me.team->taken[owner * MOST_PHASES + me.phase].value;
        int64_t first = count * owner / me.threads, end = count * (owner + 1) / me.threads, item;
        for (; first + *taken < end && (item = first + (*taken)++) < end; done++)
            work(job, item, me.thread);
    }
    return done;
}

// A phase whose results the next one reads. It ends when the work is done, whoever did it.
INLINE void share(Member *me, int64_t count, Work work, const void *job) {
    atomic_long *finished = &me->team->finished[me->phase].value;
    int64_t done = take_items(*me, count, work, job);
    if (done) *finished += done;
    for (int spins = 1; *finished < count; spins++) {
        relax();
        if (spins % SPINS_PER_YIELD == 0) sched_yield();  // There may be more threads than cores.
    }
    me->phase++;
}

// The last phase. ggml waits for all threads after it.
INLINE void share_last(Member me, int64_t count, Work work, const void *job) {
    take_items(me, count, work, job);
    if (++me.team->departed.value < me.threads) return;
    Counter *end = me.team->taken + me.threads * MOST_PHASES;
    for (int phase = 0; phase < me.phase; phase++)
        atomic_store_explicit(&me.team->finished[phase].value, 0, memory_order_relaxed);
    for (Counter *taken = me.team->taken; taken < end; taken++)
        if (taken->value) atomic_store_explicit(&taken->value, 0, memory_order_relaxed);
    atomic_store_explicit(&me.team->departed.value, 0, memory_order_relaxed);
}
