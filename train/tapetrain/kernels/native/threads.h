// Run tasks with the processor's widest vectors, on several threads.
// Each task has results of its own, so it makes no difference which thread runs it.
#pragma once
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "kernels.h"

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

// `cost` is in multiplications of a matrix product. Waking a thread pays after some tens of microseconds of them.
static int threads_for(int64_t tasks, int64_t cost) {
    return smaller(tapetrain_threads, smaller(tasks, 1 + (cost >> 22)));
}

typedef struct Queue {
    Task *run;
    const void *work;
    int64_t tasks;
    atomic_llong next_task;
    int threads, joined, helping;
    fenv_t rounding;  // TensorFlow's threads flush tiny numbers to zero, and a helper must do as its caller does.
    struct Queue *next;
} Queue;

// Helpers sleep between calls. One that was started for each call would often begin on its caller's core.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t work_arrived = PTHREAD_COND_INITIALIZER, helper_left = PTHREAD_COND_INITIALIZER;
static Queue *open_queues;  // Several operations may run at once.
static int helpers;
static atomic_llong changes;  // How often either has been signalled.

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

// Waking takes a good part of a short operation, so a thread first stays awake for a moment, and gives way to any other.
static void wait_for(pthread_cond_t *change) {
    const int64_t seen = changes;
    pthread_mutex_unlock(&lock);
    for (const double until = seconds() + 0.0005; changes == seen && seconds() < until;) sched_yield();
    pthread_mutex_lock(&lock);
    if (changes == seen) pthread_cond_wait(change, &lock);
}

static void take_tasks(Queue *queue, int thread) {
    pthread_mutex_unlock(&lock);
    for (int64_t task; (task = queue->next_task++) < queue->tasks;) queue->run(queue->work, task, thread);
    pthread_mutex_lock(&lock);
}

static void *help(void *unused) {
    pthread_mutex_lock(&lock);
    while (true) {
        Queue *queue = open_queues;
        while (queue && queue->joined == queue->threads) queue = queue->next;
        if (!queue) {
            wait_for(&work_arrived);
            continue;
        }
        fesetenv(&queue->rounding);
        queue->helping++;
        take_tasks(queue, queue->joined++);
        if (--queue->helping > 0) continue;
        changes++;
        pthread_cond_broadcast(&helper_left);
    }
    return NULL;
}

// The caller is one of the threads, and waits for no helper that has not begun.
static void run_tasks(Task *run, const void *work, int64_t tasks, int threads) {
    if (!tasks) return;
    Queue queue = {.run = run, .work = work, .tasks = tasks, .threads = threads, .joined = 1};
    fegetenv(&queue.rounding);
    const int wanted = threads > 1 ? tapetrain_threads - 1 : 0;
    pthread_mutex_lock(&lock);
    for (pthread_t helper; helpers < wanted && pthread_create(&helper, NULL, help, NULL) == 0;) helpers++;
    queue.next = open_queues;
    open_queues = &queue;
    changes += threads > 1;
    for (int woken = 1; woken < threads; woken++) pthread_cond_signal(&work_arrived);
    take_tasks(&queue, 0);
    Queue **link = &open_queues;
    while (*link != &queue) link = &(*link)->next;
    *link = queue.next;
    while (queue.helping) wait_for(&helper_left);
    pthread_mutex_unlock(&lock);
}
