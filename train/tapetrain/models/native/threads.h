// Share out tasks over threads. Each task has results of its own, so it makes no difference which thread runs it.
#include <pthread.h>
#include <stdatomic.h>

#include "kernels.h"

enum { MOST_THREADS = 64 };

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
