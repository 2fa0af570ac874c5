// Run tasks with the processor's widest vectors, on several threads.
// Each task has results of its own, so it makes no difference which thread runs it.
#pragma once
#include <pthread.h>
#include <stdatomic.h>

#include "kernels.h"

enum { MOST_THREADS = 64 };

// library.py reads and sets these two.
int tapetrain_lanes = 4, tapetrain_threads = 1;

static void choose_instructions(void) {
#ifdef __x86_64__
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        tapetrain_lanes = __builtin_cpu_supports("avx512f") ? 16 : 8;
#endif
}

static const Kernels *kernels(void) {
#ifdef __x86_64__
    if (tapetrain_lanes == 16) return &avx512_kernels;
    if (tapetrain_lanes == 8) return &avx2_kernels;
#endif
    return &baseline_kernels;
}

// `cost` is in multiplications of a matrix product. A thread repays its start after about 0.1 ms of them.
static int threads_for(int64_t tasks, int64_t cost) {
    return smaller(smaller(tapetrain_threads, MOST_THREADS), smaller(tasks, 1 + (cost >> 23)));
}

typedef struct {
    Task *run;
    const void *work;
    int64_t tasks;
    atomic_llong next_task;
    atomic_int next_thread;
} Queue;

static void *take_tasks(void *shared) {
    Queue *queue = shared;
    int thread = queue->next_thread++;
    for (int64_t task; (task = queue->next_task++) < queue->tasks;) queue->run(queue->work, task, thread);
    return NULL;
}

// The caller is one of the threads. A new one starts in some microseconds, and rounds as the caller does.
static void run_tasks(Task *run, const void *work, int64_t tasks, int threads) {
    Queue queue = {.run = run, .work = work, .tasks = tasks};
    pthread_t others[MOST_THREADS];
    int started = 0;
    while (started < threads - 1 && pthread_create(&others[started], NULL, take_tasks, &queue) == 0) started++;
    take_tasks(&queue);
    while (started) pthread_join(others[--started], NULL);
}
